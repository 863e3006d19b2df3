# The least that a Prometheus needs for Ballast. List every node under `targets`.
global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files:
  - rules.yml
  - alerts.yml

scrape_configs:
  - job_name: ballast
    static_configs:
      - targets: ["127.0.0.1:9756"]
