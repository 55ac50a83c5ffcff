global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: responses-gateway
    authorization:
      credentials_file: /run/metrics/key
    static_configs:
      - targets: ["gateway:8088"]
