apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gpuloom
  labels:
    app.kubernetes.io/name: gpuloom
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuloom
