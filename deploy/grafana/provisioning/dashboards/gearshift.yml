apiVersion: 1
providers:
  - name: Gearshift
    type: file
    options:
      path: /etc/grafana/dashboards
