# Copy this into Grafana's provisioning/dashboards directory.
apiVersion: 1
providers:
  - name: Ballast
    folder: Ballast
    type: file
    options:
      path: /usr/share/ballast/dashboards/grafana
