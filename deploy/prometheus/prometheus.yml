global:
  scrape_interval: 5s # a shift of engines takes seconds, and a longer interval would blur it
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: gearshift
    static_configs:
      - targets: [gateway:8000]
    # Any key without `models` will do. Remove this if the server has no keys, or sets open_metrics.
    authorization:
      credentials_file: /run/secrets/gearshift_metrics_key
