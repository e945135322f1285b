# This needs an adapter that serves the metric through custom.metrics.k8s.io. See docs/cluster.md.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: gpuloom
  labels:
    app.kubernetes.io/name: gpuloom
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: gpuloom
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric:
          name: gpuloom_requests_waiting
        target:
          type: AverageValue
          averageValue: "4"
  behavior:
    # A new pod takes minutes to load, and the queue stays long meanwhile.
    scaleUp:
      stabilizationWindowSeconds: 60
      policies:
        - {type: Pods, value: 2, periodSeconds: 180}
    # An empty queue does not show how much capacity is spare, so pods are removed one at a time.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies:
        - {type: Pods, value: 1, periodSeconds: 600}
