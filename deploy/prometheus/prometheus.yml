global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The rules and the dashboard select this job's name.
  - job_name: memetag
    # Compose answers a service's name with the address of each of its containers.
    dns_sd_configs:
      - names: [worker]
        type: A
        port: 9464
        refresh_interval: 15s
