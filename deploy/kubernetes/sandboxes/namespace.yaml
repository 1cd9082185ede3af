# Where `--runtime kubernetes` runs its pods: see docs/reference/kubernetes-runtime.md.
# It is a namespace of its own, since whoever may create pods in one can read all of its Secrets.
apiVersion: v1
kind: Namespace
metadata:
  name: envserver-sandboxes
  labels: { pod-security.kubernetes.io/enforce: baseline }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: envserver-sandboxes, namespace: envserver-sandboxes }
rules:
  - { apiGroups: [""], resources: [pods], verbs: [create, get, delete] }
  - { apiGroups: [""], resources: [pods/exec], verbs: [create, get] } # a WebSocket opens with a GET
  - { apiGroups: [batch], resources: [jobs], verbs: [create, patch, delete] } # the Job that owns a worker's pods
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: no-network, namespace: envserver-sandboxes }
spec: # commands and model calls travel through the API server, which no policy affects
  podSelector:
    matchLabels: { envserver/network: none }
  policyTypes: [Ingress, Egress]
