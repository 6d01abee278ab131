# Watches the server and the schedule on this machine. With a Prometheus of your own, copy both jobs and keep their names.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: sidmill-server
    static_configs: [{targets: ["127.0.0.1:8000"]}]
    # If SIDMILL_TOKEN is set, put it in a file outside the project, and name that here:
    # authorization: {credentials_file: /etc/prometheus/sidmill-token}

  - job_name: sidmill-schedule  # or a team's worker
    static_configs: [{targets: ["127.0.0.1:4300"]}]
