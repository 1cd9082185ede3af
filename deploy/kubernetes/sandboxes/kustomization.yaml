# Gives the workers a service account, for `--runtime kubernetes`. namespace.yaml is applied apart from this.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [account.yaml]
patches:
  - target: { kind: Deployment, name: envserver-worker }
    patch: |
      - { op: add, path: /spec/template/spec/serviceAccountName, value: envserver-worker }
      - { op: replace, path: /spec/template/spec/automountServiceAccountToken, value: true }
