# Sends stallwatch's alerts to a chat webhook. See docs/alerts.md.
route:
  receiver: nobody
  routes:
    - matchers: [alertname =~ "Stallwatch.*"]
      receiver: stallwatch-chat
      # One fault on many nodes is one message.
      group_by: [alertname, case]
      group_wait: 30s
      group_interval: 5m
      repeat_interval: 12h

receivers:
  - name: nobody
  - name: stallwatch-chat
    slack_configs:
      - api_url_file: /etc/prometheus/stallwatch-webhook
        send_resolved: true
        title: '{{ .CommonLabels.alertname }}: {{ len .Alerts.Firing }} firing, {{ len .Alerts.Resolved }} resolved'
        text: |-
          {{ range .Alerts }}{{ if eq .Status "resolved" }}Resolved: {{ end }}{{ .Annotations.summary }}
          {{ end }}
