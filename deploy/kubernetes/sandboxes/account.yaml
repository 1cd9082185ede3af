apiVersion: v1
kind: ServiceAccount
metadata:
  name: envserver-worker
