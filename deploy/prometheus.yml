global:
  scrape_interval: 15s
scrape_configs:
  - job_name: trunkline
    authorization:
      credentials_file: /run/secrets/admin_key
    static_configs:
      - targets: ["trunkline:8000"]
