apiVersion: 1
providers:
  - name: memetag
    type: file
    options:
      path: /etc/grafana/dashboards
