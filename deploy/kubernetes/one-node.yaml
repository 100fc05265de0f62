# One server on 8 H200s. docs/fleet.md says what it needs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: finback
spec:
  replicas: 1
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a new pod needs an old one's GPUs
  progressDeadlineSeconds: 4500
  selector:
    matchLabels: {app: finback}
  template:
    metadata:
      labels: {app: finback}
    spec:
      terminationGracePeriodSeconds: 630 # the pause below, and --shutdown-timeout
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: finback
          image: finback
          args:
            - serve
            - --model-path=/models/DeepSeek-V4.1-Flash
            - --served-model-name=DeepSeek-V4.1-Flash
            - --speculative-algorithm=DSPARK
            - --tp-size=8
            - --config=/keys/keys.yaml
            - --host=0.0.0.0
            - --port=30000
            - --enable-metrics
          ports:
            - {name: http, containerPort: 30000}
          resources:
            requests: {cpu: "32", memory: 256Gi}
            limits: {nvidia.com/gpu: "8"}
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 10
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 30
            timeoutSeconds: 25
          lifecycle:
            preStop: # new requests go elsewhere before SIGTERM makes this server refuse them
              exec: {command: [sleep, "15"]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: home, mountPath: /home/finback}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: keys # as an argument, a key would show in the node's list of processes
          secret: {secretName: finback, items: [{key: keys.yaml, path: keys.yaml}]}
        - name: home
          emptyDir: {}
        - name: shm # for NCCL
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: finback
spec:
  selector: {app: finback}
  ports:
    - {name: http, port: 30000, targetPort: http}
