# What the Compose stack serves. After an edit: docker compose exec gateway sh -c 'kill -HUP 1'
server:
  host: 0.0.0.0 # inside the container; the port is published on loopback
  api_keys:
    - {key: "${GEARSHIFT_ADMIN_KEY}", name: admin, admin: true}
    - {key: "${GEARSHIFT_WEBUI_KEY}", name: open-webui}
    - {key: "${GEARSHIFT_METRICS_KEY}", name: prometheus}

models:
  qwen2.5-1.5b: # small enough for a CPU, and able to call Open WebUI's tools
    variants:
      lean:
        engine: llamacpp
        weights: Qwen/Qwen2.5-1.5B-Instruct-GGUF:Q4_K_M
        context: 16384
        preload: true
