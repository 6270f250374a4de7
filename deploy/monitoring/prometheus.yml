global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  # Each scheduler directly: the published port leads to either gateway.
  - job_name: phalanx
    authorization:
      # The compose file writes the API key here. Without one, the file is empty.
      credentials_file: /tmp/api-key
    static_configs:
      - targets: [scheduler-a:8000, scheduler-b:8000]

  - job_name: phalanx-gateway
    authorization:
      credentials_file: /tmp/api-key
    static_configs:
      - targets: [gateway-a:8000, gateway-b:8000]
