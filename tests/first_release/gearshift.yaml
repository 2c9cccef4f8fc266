# Every key that the first release took.
version: 1
server:
  host: 127.0.0.1
  port: 8000
  api_keys: [{key: a-key-that-is-long-enough, name: me, admin: true, rate: 60/min, concurrency: 2}]
  allow_unauthenticated: false
  open_metrics: true
  allowed_hosts: [gateway.example]
  cors_origins: ["https://chat.example"]
  fetch_images: false
  continue_streams: false
  log_format: json
  log_level: debug
limits:
  max_queued: 64
  max_queued_bytes: 64MiB
  max_wait: 5m
  max_body: 32MiB
  client_timeout: 30s
  start_timeout: 10m
  stall_timeout: 2m
  drain_timeout: 30s
devices:
  gpu0: {memory: 22GiB}
cluster: {ray_address: auto, node_port: 8100}
models:
  m:
    task: chat
    aliases: [gpt-4o-mini]
    defaults: {temperature: 0.7, top_k: 20, chat_template_kwargs: {enable_thinking: false}}
    variants:
      v: {engine: command, command: ["true", "{port}"], env: {A: b}, context: 4096}
      spare: {engine: openai, url: "http://127.0.0.1:9/v1", remote_model: r, api_key: k}
      batch: {engine: vllm, weights: o/awq, replicas: {min: 0, max: 2}, trust_remote_code: true}
      lean:
        engine: llamacpp
        weights: o/gguf:Q4_K_M
        role: pinned
        device: [gpu0, gpu1]
        memory: 6GiB
        slots: 2
        preload: true
        idle_timeout: never
        kv_cache: q8_0
        draft: o/draft
        lora: {tuned: o/adapter}
        mmproj: o/eyes
        chat_template: ./chat.jinja
        speed: {1: 187, 8: 156}
        start_time: 40s
        supports: {tools: false, json_schema: true}
        executable: /opt/llama.cpp/llama-server
        args: [--threads, 8]
