apiVersion: apps/v1
kind: Deployment
metadata:
  name: dista-worker
spec:
  # The autoscaler owns the number of replicas. A leaving worker needs another to hand over to.
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: dista, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: dista, app.kubernetes.io/component: worker}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      # Longer than DISTA_DRAIN_SECONDS. Raise both past your longest task.
      terminationGracePeriodSeconds: 40
      # The pod's own process 1 then reaps what the children of tasks leave behind.
      shareProcessNamespace: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: dista
          imagePullPolicy: IfNotPresent
          envFrom:
            - configMapRef: {name: dista}
            - secretRef: {name: dista}
          env:
            - {name: DISTA_ROLE, value: worker}
            - {name: DISTA_DRAIN_SECONDS, value: "25"}
            - {name: DISTA_HEAD, value: "dista-head:6390"}
            - name: DISTA_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: DISTA_ADVERTISE
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # Named on its own, so that the pod waits until there is one.
            - name: DISTA_TOKEN
              valueFrom: {secretKeyRef: {name: dista, key: DISTA_TOKEN}}
          ports:
            - {name: metrics, containerPort: 9090}
          # A worker answers as soon as it starts, so being ready does not mean that it has joined.
          startupProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /metrics, port: metrics}
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            timeoutSeconds: 3
            failureThreshold: 6
          # The store counts towards the memory limit.
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /dev/shm}
            - {name: spill, mountPath: /tmp}
      volumes:
        - name: store
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: spill
          emptyDir: {}
