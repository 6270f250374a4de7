apiVersion: 1
providers:
  - name: Phalanx
    type: file
    options:
      path: /var/lib/grafana/dashboards
