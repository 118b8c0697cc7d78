apiVersion: apps/v1
kind: Deployment
metadata:
  name: memetag-worker
spec:
  # No `replicas`: each apply would undo what KEDA or `kubectl scale` has set.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: memetag, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: memetag, app.kubernetes.io/component: worker}
    spec:
      # MEMETAG_DRAIN_TIMEOUT to finish the posts in hand, and up to 30 s to close.
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      enableServiceLinks: false  # a Service named memetag-… would set MEMETAG_… variables
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: memetag, app.kubernetes.io/component: worker}
      containers:
        - name: worker
          image: memetag:cpu
          args: [worker]
          envFrom:
            - configMapRef: {name: memetag}
            - secretRef: {name: memetag, optional: true}
          ports:
            - {name: metrics, containerPort: 9464}
          # /healthz passes while the models load, so this waits only for Python to start.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 24
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 2Gi, ephemeral-storage: 1Gi}
            # A worker counts its threads from the CPU limit. A swap holds two bundles at once.
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: registry, mountPath: /var/lib/memetag/registry, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: registry
          persistentVolumeClaim: {claimName: memetag-registry}
        - name: tmp
          emptyDir: {sizeLimit: 8Gi}  # 320 downloads of 20 MiB
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: memetag-worker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow  # with Kafka down none is ready, and no node would drain
  selector:
    matchLabels: {app.kubernetes.io/name: memetag, app.kubernetes.io/component: worker}
