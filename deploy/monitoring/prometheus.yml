global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  # Each scheduler directly: through the balancer, a scrape would reach either one, and neither while it recovers.
  - job_name: phalanx
    authorization:
      # The compose file writes the API key here. Without one, the file is empty.
      credentials_file: /tmp/api-key
    static_configs:
      - targets: [scheduler-a:8000, scheduler-b:8000]
