# deploy/new-secrets && docker compose up --detach --wait
# Ports, GPUs and the rest are in docs/deployment.md.
name: gearshift

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # rotates, which the default does not

services:
  gateway:
    <<: *service
    build: {context: ., dockerfile: deploy/Dockerfile, target: cpu}
    init: true # reaps what a killed engine leaves behind
    cap_drop: [ALL]
    stop_grace_period: 90s # limits.drain_timeout, then time for the engines to stop
    ports: ["127.0.0.1:8000:8000"]
    environment:
      GEARSHIFT_ADMIN_KEY: ${GEARSHIFT_ADMIN_KEY:?run deploy/new-secrets first}
      GEARSHIFT_WEBUI_KEY: ${GEARSHIFT_WEBUI_KEY:?run deploy/new-secrets first}
      GEARSHIFT_METRICS_KEY: ${GEARSHIFT_METRICS_KEY:?run deploy/new-secrets first}
      HF_TOKEN: # passed on if set; for gated weights
    volumes:
      # The folder, not the file: an editor replaces the file, and a reload must see the new one.
      - ./deploy/compose:/etc/gearshift:ro
      - gateway-cache:/var/cache/gearshift
      - gateway-state:/var/lib/gearshift
    # Its health check is the image's.

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    cap_drop: [ALL]
    ports: ["127.0.0.1:9090:9090"]
    secrets: [gearshift_metrics_key]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 10s
      start_period: 30s

  grafana:
    <<: *service
    image: grafana/grafana:12.3.1
    cap_drop: [ALL]
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run deploy/new-secrets first}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/gearshift.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      start_period: 2m

  open-webui:
    <<: *service
    image: openwebui/open-webui:0.12.4
    ports: ["127.0.0.1:8080:8080"]
    environment: # each is explained in docs/open-webui.md
      OPENAI_API_BASE_URL: http://gateway:8000/v1
      OPENAI_API_KEY: ${GEARSHIFT_WEBUI_KEY:?run deploy/new-secrets first}
      OPENAI_API_CONFIGS: '{"0": {"headers": {"x-gearshift-task": "{{TASK}}", "x-gearshift-conversation": "{{CHAT_ID}}"}}}'
      WEBUI_SECRET_KEY: ${WEBUI_SECRET_KEY:?run deploy/new-secrets first}
      CORS_ALLOW_ORIGIN: http://127.0.0.1:8080;http://localhost:8080
      ENABLE_PERSISTENT_CONFIG: "false"
      ENABLE_OLLAMA_API: "false"
      ENABLE_VERSION_UPDATE_CHECK: "false"
      ENABLE_COMMUNITY_SHARING: "false"
      ANONYMIZED_TELEMETRY: "false"
    volumes:
      - open-webui:/app/backend/data
    depends_on:
      gateway: {condition: service_healthy}
    healthcheck:
      test: [CMD, curl, -fsS, -o, /dev/null, "http://127.0.0.1:8080/health"]
      interval: 10s
      start_period: 5m

secrets:
  gearshift_metrics_key:
    environment: GEARSHIFT_METRICS_KEY

volumes:
  gateway-cache:
  gateway-state:
  prometheus:
  grafana:
  open-webui:
