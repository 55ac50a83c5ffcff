# docker compose up                                               in front of an engine on the host's port 8000
# RG_UPSTREAM=http://vllm:8000 docker compose --profile vllm up   with vLLM on the GPUs
# RG_UPSTREAM=http://cpu:8000 docker compose --profile cpu up     with a small model on the CPU
# docker compose --profile monitoring up                          with Prometheus and Grafana
# RG_STORE=postgresql://gateway@postgres/gateway docker compose --profile postgres up     on PostgreSQL
#
# Settings go in .env: see .env.example and docs/deploy.md.
name: responses-gateway

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # rotates, which the default driver does not

services:
  gateway:
    <<: *service
    build:
      context: .
      dockerfile: deploy/Dockerfile
    entrypoint: [with-metrics-key]
    env_file:
      - path: .env
        required: false
    environment:
      RG_HOST: 0.0.0.0
      RG_PORT: 8088
      RG_UPSTREAM: ${RG_UPSTREAM:-http://host.docker.internal:8000}
      RG_STORE: ${RG_STORE:-redis://redis:6379}
      RG_UPSTREAM_API_KEY: ${RG_UPSTREAM_API_KEY:-}
      # With the port opened, a missing key becomes an invalid one, and the gateway refuses to start.
      # (A nested ${KEY:?} would say so sooner, but Compose 2 raises it even where it does not apply.)
      RG_API_KEY: ${RG_API_KEY:-${GATEWAY_ADDRESS:+not set}}
      RG_ADMIN_KEY: ${RG_ADMIN_KEY:-}
      RG_METRICS_KEY: ${RG_METRICS_KEY:-}
    volumes: ["metrics-key:/run/metrics"]
    ports: ["${GATEWAY_ADDRESS:-127.0.0.1}:${GATEWAY_PORT:-8088}:8088"]
    extra_hosts: ["host.docker.internal:host-gateway"]
    networks: [default, store]
    depends_on:
      redis:
        condition: service_healthy
      postgres:
        condition: service_healthy
        required: false
    read_only: true
    tmpfs: [/tmp] # workers share their metrics here
    cap_drop: [ALL]
    ulimits:
      nofile: 65536 # two sockets a stream
    stop_grace_period: ${GATEWAY_STOP_GRACE:-40s}

  redis:
    <<: *service
    image: redis:8.12.0-alpine
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --appendfsync
      - ${REDIS_APPENDFSYNC:-everysec}
      - --maxmemory
      - ${REDIS_MAXMEMORY:-1gb}
      # Evicting a turn would break every chain that passes through it.
      - --maxmemory-policy
      - noeviction
    volumes: ["redis:/data"]
    networks: [store]
    read_only: true
    healthcheck:
      test: [CMD, redis-cli, -e, ping] # -e: fail while Redis is still loading its file
      interval: 2s
      timeout: 3s
      retries: 5
      start_period: 5m

  postgres:
    <<: *service
    profiles: [postgres]
    image: postgres:18.6-alpine
    environment:
      POSTGRES_USER: gateway
      POSTGRES_DB: gateway
      POSTGRES_HOST_AUTH_METHOD: trust
    volumes: ["postgres:/var/lib/postgresql"]
    networks: [store]
    shm_size: 256mb
    stop_grace_period: 60s
    healthcheck:
      # Over TCP, since the server that sets up a new volume listens only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, gateway]
      interval: 2s
      timeout: 3s
      retries: 5
      start_period: 5m

  vllm:
    <<: *service
    profiles: [vllm]
    image: ${VLLM_IMAGE:-vllm/vllm-openai:v0.36.0}
    command: >-
      ${VLLM_MODEL:-Qwen/Qwen3-8B}
      --port 8000
      --enable-auto-tool-choice
      --tool-call-parser ${VLLM_TOOL_PARSER:-hermes}
      --reasoning-parser ${VLLM_REASONING_PARSER:-qwen3}
      --enable-prompt-tokens-details
      ${VLLM_ARGS:-}
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
      VLLM_NO_USAGE_STATS: 1
    volumes: ["vllm:/root/.cache"]
    shm_size: 16gb
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  cpu:
    <<: *service
    profiles: [cpu]
    build:
      context: deploy
      dockerfile: cpu.Dockerfile
    command: >-
      llama-server
      --hf-repo ${CPU_MODEL:-Qwen/Qwen3-0.6B-GGUF:Q8_0}
      --host 0.0.0.0 --port 8000
      --ctx-size ${CPU_CONTEXT:-16384}
      --cache-ram 1024
      --no-ui
    volumes: ["cpu:/home/mambauser/.cache"]
    cap_drop: [ALL]

  prometheus:
    <<: *service
    profiles: [monitoring]
    image: prom/prometheus:v3.17.0
    volumes:
      - metrics-key:/run/metrics:ro
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    cap_drop: [ALL]

  grafana:
    <<: *service
    profiles: [monitoring]
    image: grafana/grafana:13.4.1
    environment:
      # Read-only and with no account, so there is no default password to forget.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/gateway.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
    volumes:
      - ./deploy/monitoring/grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./deploy/monitoring/grafana/provider.yml:/etc/grafana/provisioning/dashboards/gateway.yml:ro
      - ./deploy/monitoring/grafana/dashboard.json:/etc/grafana/dashboards/gateway.json:ro
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    cap_drop: [ALL]

networks:
  store:
    internal: true # the stores have no password, so only the gateway shares a network with them

volumes:
  metrics-key:
  redis:
  postgres:
  vllm:
  cpu:
  prometheus:
