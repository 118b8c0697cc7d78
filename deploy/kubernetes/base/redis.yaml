# Only a cache: one copy, nothing on disk, and the oldest entries go when it is full.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: memetag-redis
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: memetag-redis}
  template:
    metadata:
      labels: {app.kubernetes.io/name: memetag-redis}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:8.2-alpine
          args: [redis-server, --save, "", --maxmemory, 1gb, --maxmemory-policy, allkeys-lru]
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
          resources:
            requests: {cpu: 100m, memory: 1536Mi}
            limits: {memory: 1536Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: memetag-redis
spec:
  selector: {app.kubernetes.io/name: memetag-redis}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
# Whoever can write to Redis can decide a verdict.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: memetag-redis
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: memetag-redis}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: memetag}
      ports:
        - port: 6379
