# Needs an adapter, such as prometheus-adapter, that offers the head's gauge as a custom metric.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: dista-worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: dista-worker}
  # An actor takes a whole worker, so keep this above the number of actors.
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Object
      object:
        describedObject: {apiVersion: v1, kind: Pod, name: dista-head-0}
        metric: {name: dista_queue_depth}
        # Tasks for each worker: the head's pipeline times DISTA_WORKER_SLOTS.
        target: {type: AverageValue, averageValue: "2"}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 60
      # Few at a time, because those that stay take over the results of those that go.
      policies:
        - {type: Percent, value: 25, periodSeconds: 30}
