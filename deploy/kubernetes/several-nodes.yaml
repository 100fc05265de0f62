# One server on two nodes of 8 H200s. docs/fleet.md says what it needs.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: finback-nodes
spec:
  replicas: 2 # equal to --nnodes
  serviceName: finback-nodes
  podManagementPolicy: Parallel # no node is ready until all have joined
  updateStrategy: {type: OnDelete} # nodes of two versions refuse each other, so delete all the pods together
  selector:
    matchLabels: {app: finback-nodes}
  template:
    metadata:
      labels: {app: finback-nodes}
    spec:
      terminationGracePeriodSeconds: 630 # the pause below, and --shutdown-timeout
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      initContainers:
        - name: await-name
          image: finback
          command: [sh, -c, "until getent hosts finback-nodes-0.finback-nodes; do sleep 1; done"]
      containers:
        - name: finback
          image: finback
          args:
            - serve
            - --model-path=/models/DeepSeek-V4.1-Flash
            - --served-model-name=DeepSeek-V4.1-Flash
            - --speculative-algorithm=DSPARK
            - --tp-size=16
            - --attn-dp-size=16
            - --ep-size=16
            - --nnodes=2
            - --node-rank=$(NODE_RANK)
            - --dist-init-addr=finback-nodes-0.finback-nodes:5000
            - --config=/keys/keys.yaml
            - --host=0.0.0.0
            - --port=30000
            - --enable-metrics
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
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
# Gives node 0 its name, before it is ready.
apiVersion: v1
kind: Service
metadata:
  name: finback-nodes
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: finback-nodes}
---
# Only node 0 serves the API.
apiVersion: v1
kind: Service
metadata:
  name: finback-nodes-api
spec:
  selector: {app: finback-nodes, apps.kubernetes.io/pod-index: "0"}
  ports:
    - {name: http, port: 30000, targetPort: http}
---
# The rendezvous and the collectives ask for no secret.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: finback-nodes
spec:
  podSelector:
    matchLabels: {app: finback-nodes}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: finback-nodes}
    - ports:
        - {port: http}
