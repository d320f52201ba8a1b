apiVersion: batch/v1
kind: Job
metadata:
  name: dista-driver
spec:
  # dista retries tasks itself, and a second driver would repeat the whole job.
  backoffLimit: 0
  template:
    metadata:
      labels: {app.kubernetes.io/name: dista, app.kubernetes.io/component: driver}
    spec:
      restartPolicy: Never
      # A driver handles no signals, so as process 1 it would ignore SIGTERM and keep its work going.
      shareProcessNamespace: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: driver
          image: dista
          imagePullPolicy: IfNotPresent
          envFrom:
            - configMapRef: {name: dista}
            - secretRef: {name: dista}
          env:
            - {name: DISTA_HEAD, value: "dista-head:6390"}
            - name: DISTA_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # Named on its own, so that the pod waits until there is one.
            - name: DISTA_TOKEN
              valueFrom: {secretKeyRef: {name: dista, key: DISTA_TOKEN}}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /dev/shm}
            - {name: spill, mountPath: /tmp}
      volumes:
        - name: store
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
        - name: spill
          emptyDir: {}
