# kubectl apply -k deploy/kubernetes, once the Secrets exist: see docs/reference/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [broker.yaml, workers.yaml, autoscaler.yaml]
# components: [sandboxes] # for --runtime kubernetes
images:
  - name: envserver
    newName: registry.example.com/envserver # where you pushed the image
    newTag: latest
configMapGenerator: # its name carries a hash, so a change restarts the broker
  - name: envserver-config
    files: [envserver.toml]
