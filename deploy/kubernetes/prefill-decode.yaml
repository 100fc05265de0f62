# Prefill and decode servers on 8 H200s each, a store, and SGLang's router. docs/fleet.md says what they need.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: finback-prefill
spec:
  replicas: 1
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a new pod needs an old one's GPUs
  progressDeadlineSeconds: 4500
  selector:
    matchLabels: {app: finback-fleet, role: prefill}
  template:
    metadata:
      labels: {app: finback-fleet, role: prefill}
      annotations: {sglang.ai/bootstrap-port: "8998"}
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
            - --disaggregation-mode=prefill
            - --disaggregation-bootstrap-port=8998
            - --enable-hierarchical-cache
            - --hicache-size=16
            - --hicache-storage-backend=file
            - --file-storage-path=/pages
            - '--hicache-storage-backend-extra-config={"max_size": "900Gi"}'
            - --host=0.0.0.0
            - --port=30000
            - --enable-metrics
          env:
            - name: FINBACK_NODE_SECRET
              valueFrom:
                secretKeyRef: {name: finback, key: node-secret}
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
            - {name: home, mountPath: /home/finback}
            - {name: shm, mountPath: /dev/shm}
            - {name: pages, mountPath: /pages}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: home
          emptyDir: {}
        - name: shm # for NCCL
          emptyDir: {medium: Memory}
        - name: pages
          persistentVolumeClaim: {claimName: finback-pages}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: finback-decode
spec:
  replicas: 1
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a new pod needs an old one's GPUs
  progressDeadlineSeconds: 4500
  selector:
    matchLabels: {app: finback-fleet, role: decode}
  template:
    metadata:
      labels: {app: finback-fleet, role: decode}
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
            - --attn-dp-size=8
            - --moe-a2a-backend=megamoe
            - --disaggregation-mode=decode
            - --host=0.0.0.0
            - --port=30000
            - --enable-metrics
          env:
            - name: FINBACK_NODE_SECRET
              valueFrom:
                secretKeyRef: {name: finback, key: node-secret}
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
            - {name: home, mountPath: /home/finback}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: home
          emptyDir: {}
        - name: shm # for NCCL
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: finback-pages
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: finback-router
spec:
  replicas: 1
  selector:
    matchLabels: {app: finback-fleet, role: router}
  template:
    metadata:
      labels: {app: finback-fleet, role: router}
    spec:
      terminationGracePeriodSeconds: 630
      serviceAccountName: finback-router
      securityContext: {runAsNonRoot: true}
      containers:
        - name: router
          image: finback
          command: [python, -m, sglang_router.launch_router]
          args:
            - --pd-disaggregation
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=30000
            - --prefill-selector
            - app=finback-fleet
            - role=prefill
            - --decode-selector
            - app=finback-fleet
            - role=decode
            - --health-check-timeout-secs=25
            - --shutdown-grace-period-secs=600
            - --host=0.0.0.0
            - --port=30000
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: http, containerPort: 30000}
          resources:
            requests: {cpu: "4", memory: 4Gi}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
          livenessProbe:
            httpGet: {path: /liveness, port: http}
          lifecycle:
            preStop:
              exec: {command: [sleep, "15"]}
---
apiVersion: v1
kind: Service
metadata:
  name: finback-router
spec:
  selector: {app: finback-fleet, role: router}
  ports:
    - {name: http, port: 30000, targetPort: http}
---
# The router finds the servers by watching the namespace's pods.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: finback-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: finback-router
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: finback-router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: finback-router}
subjects:
  - {kind: ServiceAccount, name: finback-router}
---
# Pages travel unencrypted, and a request names the host that a decode server connects to.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: finback-fleet
spec:
  podSelector:
    matchLabels: {app: finback-fleet}
    matchExpressions:
      - {key: role, operator: In, values: [prefill, decode]}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: finback-fleet}
