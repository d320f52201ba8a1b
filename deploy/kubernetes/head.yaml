apiVersion: v1
kind: Service
metadata:
  name: dista-head
spec:
  clusterIP: None
  # Workers and drivers retry by themselves, and a missing name would be cached.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: dista, app.kubernetes.io/component: head}
  ports:
    - {name: dista, port: 6390}
    - {name: metrics, port: 9090}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: dista-head
spec:
  serviceName: dista-head
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: dista, app.kubernetes.io/component: head}
  template:
    metadata:
      labels: {app.kubernetes.io/name: dista, app.kubernetes.io/component: head}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: head
          image: dista
          imagePullPolicy: IfNotPresent
          command: [dista, head]
          envFrom:
            - configMapRef: {name: dista}
          env:
            - name: DISTA_TOKEN
              valueFrom: {secretKeyRef: {name: dista, key: DISTA_TOKEN}}
          ports:
            - {name: dista, containerPort: 6390}
            - {name: metrics, containerPort: 9090}
          # No liveness probe: a restart ends every job, which is worse than a slow answer.
          readinessProbe:
            httpGet: {path: /metrics, port: metrics}
            timeoutSeconds: 3
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
