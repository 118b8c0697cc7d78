# For the Prometheus Operator.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: memetag
spec:
  jobLabel: app.kubernetes.io/name  # gives job="memetag", which the rules and the dashboard select
  selector:
    matchLabels: {app.kubernetes.io/name: memetag, app.kubernetes.io/component: worker}
  podMetricsEndpoints:
    - {port: metrics, interval: 15s}
