# Each case has series that must fire its alert, beside near misses that must not.
rule_files: [alerts.yml]
evaluation_interval: 30s

tests:
  - name: the gateway stops answering
    interval: 30s
    input_series:
      - {series: 'up{job="gearshift", instance="gone"}', values: 1 1 0x10}
      - {series: 'up{job="gearshift", instance="restarted"}', values: 1x4 0 0 1x5}
    alert_rule_test:
      - alertname: GearshiftDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: gearshift, instance: gone}
            exp_annotations: {summary: "gone is down, or refuses Prometheus's key."}

  - name: a model has no variant left, unlike one with an engine not installed
    interval: 30s
    input_series:
      - {series: 'gearshift_variant_state{model="lost", variant="a", state="failed"}', values: 1x10}
      - {series: 'gearshift_variant_state{model="lost", variant="a", state="ready"}', values: 0x10}
      - {series: 'gearshift_variant_state{model="fine", variant="a", state="unavailable"}', values: 1x10}
      - {series: 'gearshift_variant_state{model="fine", variant="b", state="stopped"}', values: 1x10}
    alert_rule_test:
      - alertname: GearshiftModelDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, model: lost}
            exp_annotations: {summary: "No variant can serve lost. `gearshift ps` says why."}

  - name: an engine stays down between attempts, while its other replica recovers
    interval: 30s
    input_series:
      - series: gearshift_variant_state{model="m", variant="v", engine="vllm", replica="0", state="failed"}
        values: 1 0 1 1 0 1 1 1
      - series: gearshift_variant_state{model="m", variant="v", engine="vllm", replica="1", state="failed"}
        values: 1 1 1 1 1 1 0 0
      - series: gearshift_variant_state{model="m", variant="v", engine="vllm", replica="1", state="ready"}
        values: 0 0 0 0 0 0 1 1
    alert_rule_test:
      - {alertname: GearshiftEngineDown, eval_time: 1m30s, exp_alerts: []}
      - alertname: GearshiftEngineDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, variant: v, engine: vllm, replica: "0"}
            exp_annotations: {summary: v of m is down. Read its engine's log.}

  - name: an engine restarts again and again, unlike one that failed once
    interval: 5m
    input_series:
      - {series: 'gearshift_engine_failures_total{model="m", variant="shaky"}', values: 0 1 2 4}
      - {series: 'gearshift_engine_failures_total{model="m", variant="sound"}', values: 0 0 1 1}
    alert_rule_test:
      - alertname: GearshiftEngineFailingOften
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, variant: shaky}
            exp_annotations: {summary: shaky of m keeps failing. Read its engine's log.}

  - name: a queue grows, unlike a steady one and a burst that drains
    interval: 30s
    input_series:
      - {series: 'gearshift_queue_depth{model="growing"}', values: 0+3x20}
      - {series: 'gearshift_queue_depth{model="steady"}', values: 12x20}
      - {series: 'gearshift_queue_depth{model="burst"}', values: 0x10 90-10x9}
    alert_rule_test:
      - alertname: GearshiftQueueGrowing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, model: growing}
            exp_annotations: {summary: Requests for growing outrun its engines. Add slots or replicas.}

  - name: requests time out, unlike requests that are malformed
    interval: 30s
    input_series:
      - {series: 'gearshift_requests_total{model="m", outcome="ok"}', values: 0+90x20}
      - {series: 'gearshift_requests_total{model="m", outcome="queue_timeout"}', values: 0+10x20}
      - {series: 'gearshift_requests_total{model="n", outcome="invalid_request"}', values: 0+50x20}
      - {series: 'gearshift_requests_total{model="n", outcome="queue_timeout"}', values: 0x20}
    alert_rule_test:
      - alertname: GearshiftRequestsFailing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, model: m}
            exp_annotations: {summary: Over 5% of requests for m fail. The log gives each one's cause.}

  - name: a card is out of memory, unlike one that is merely well filled
    interval: 1m
    input_series:
      - {series: 'gearshift_device_memory_free_bytes{device="b/gpu0", node="b"}', values: 104857600x10}
      - {series: 'gearshift_device_memory_free_bytes{device="gpu0", node="local"}', values: 536870912x10}
    alert_rule_test:
      - alertname: GearshiftLowHeadroom
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, device: b/gpu0, node: b}
            exp_annotations: {summary: b/gpu0 has 100MiB free. See what else uses it.}

  - name: weights spill to RAM
    interval: 1m
    input_series:
      - {series: 'gearshift_variant_spilled_bytes{model="m", variant="q4"}', values: 2147483648x10}
      - {series: 'gearshift_variant_spilled_bytes{model="m", variant="q2"}', values: 0x10}
    alert_rule_test:
      - alertname: GearshiftSpill
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, variant: q4}
            exp_annotations:
              summary: q4 of m has 2GiB of weights in RAM. `gearshift plan` shows what would fit.

  - name: a model flaps between engines, unlike one that follows a few bursts
    interval: 1m
    input_series:
      - {series: 'gearshift_switches_total{model="flapping", variant="a"}', values: 0+0.5x30}
      - {series: 'gearshift_switches_total{model="flapping", variant="b"}', values: 0+0.5x30}
      - {series: 'gearshift_switches_total{model="calm", variant="a"}', values: 0+0.25x30}
    alert_rule_test:
      - alertname: GearshiftSwitchingTooOften
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, model: flapping}
            exp_annotations: {summary: "flapping keeps changing engine. Make room for both, or remove one."}
