# The job for a Prometheus in the cluster that no operator runs. Mount the gateway's RG_METRICS_KEY at the path below.
scrape_configs:
  - job_name: responses-gateway
    authorization:
      credentials_file: /run/metrics/key
    kubernetes_sd_configs:
      - role: pod
        namespaces:
          names: [responses-gateway]
        selectors:
          - role: pod
            label: app.kubernetes.io/name=responses-gateway
