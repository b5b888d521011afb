# Set TRUNKLINE_ADMIN_KEY and TRUNKLINE_API_KEY, then run: docker compose -f deploy/compose.yaml up
# To split the model across N GPUs, also set TRUNKLINE_TENSOR_PARALLEL_SIZE=N and raise `count` below to N.
name: trunkline
services:
  trunkline:
    build: ..
    image: trunkline
    init: true
    restart: unless-stopped
    # NCCL uses /dev/shm, for which Docker's default of 64 MiB is too small.
    shm_size: 1gb
    # Requests have 30 s to finish, and disk cache writes have 10 s more.
    stop_grace_period: 50s
    ports: ["127.0.0.1:8000:8000"]
    environment:
      TRUNKLINE_MODEL: ${TRUNKLINE_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      TRUNKLINE_API_KEY: ${TRUNKLINE_API_KEY:?choose a key for users}
      TRUNKLINE_ADMIN_KEY: ${TRUNKLINE_ADMIN_KEY:?choose a key for Prometheus and admins}
      TRUNKLINE_TENSOR_PARALLEL_SIZE: ${TRUNKLINE_TENSOR_PARALLEL_SIZE:-1}
      TRUNKLINE_CACHE_DIR: /home/trunkline/.cache/kv
    volumes: ["cache:/home/trunkline/.cache"]
    # Remove this section to run on the CPU.
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    secrets: [admin_key]
    volumes: ["./prometheus.yml:/etc/prometheus/prometheus.yml:ro", "prometheus:/prometheus"]
secrets:
  admin_key:
    environment: TRUNKLINE_ADMIN_KEY
volumes:
  cache:
  prometheus:
