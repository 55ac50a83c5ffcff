apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: responses-gateway
spec:
  # The alerts look for the job responses-gateway.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: responses-gateway
  podMetricsEndpoints:
    - port: http
      authorization:
        credentials:
          name: responses-gateway
          key: RG_METRICS_KEY
