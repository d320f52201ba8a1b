apiVersion: v1
kind: ConfigMap
metadata:
  name: dista
data:
  DISTA_METRICS_PORT: "9090"
  # Workers that gave up on an absent head would be restarted ever more slowly.
  DISTA_CONNECT_TIMEOUT: 1h
  # Set it here so that the head and the workers agree, as in s3://bucket/prefix.
  DISTA_CHECKPOINT_URI: ""
---
# Empty, so that no token is ever committed and applying this again keeps yours. Pods wait until it
# has DISTA_TOKEN. For checkpoints in S3, add AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
apiVersion: v1
kind: Secret
metadata:
  name: dista
type: Opaque
