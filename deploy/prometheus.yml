# For the `replicas` profile of docker-compose.yml.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: rollstitch
    static_configs:
      - targets: ["replica-1:8470", "replica-2:8470"]
