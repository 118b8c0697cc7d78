apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: memetag-registry
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
---
# Somewhere to run commands, and the only pod that may write to the registry. Scale it to 1 to use it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: memetag-cli
spec:
  replicas: 0
  selector:
    matchLabels: {app.kubernetes.io/name: memetag, app.kubernetes.io/component: cli}
  template:
    metadata:
      labels: {app.kubernetes.io/name: memetag, app.kubernetes.io/component: cli}
    spec:
      terminationGracePeriodSeconds: 1
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: cli
          image: memetag:cpu
          command: [sleep, infinity]
          workingDir: /tmp
          envFrom:
            - configMapRef: {name: memetag}
            - secretRef: {name: memetag, optional: true}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {cpu: "4", memory: 6Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: registry, mountPath: /var/lib/memetag/registry}
      volumes:
        - name: registry
          persistentVolumeClaim: {claimName: memetag-registry}
