# Tested by `promtool test rules alerts.test.yml`.
groups:
  - name: gearshift
    rules:
      - alert: GearshiftDown
        expr: up{job="gearshift"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is down, or refuses Prometheus's key."

      - alert: GearshiftModelDown
        expr: |
          sum by (instance, model) (gearshift_variant_state{state!~"failed|unavailable"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No variant can serve {{ $labels.model }}. `gearshift ps` says why."

      # Looks a minute back, so that an attempt to restart does not reset the wait.
      - alert: GearshiftEngineDown
        expr: |
          max by (instance, model, variant, engine, replica)
            (max_over_time(gearshift_variant_state{state="failed"}[1m])) == 1
          unless on (instance, model, variant, replica) gearshift_variant_state{state="ready"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.variant }} of {{ $labels.model }} is down. Read its engine's log."

      - alert: GearshiftEngineFailingOften
        expr: |
          sum by (instance, model, variant, engine)
            (increase(gearshift_engine_failures_total[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.variant }} of {{ $labels.model }} keeps failing. Read its engine's log."

      # The queue has not emptied in two minutes, and grows by over one request a minute.
      - alert: GearshiftQueueGrowing
        expr: |
          deriv(gearshift_queue_depth[5m]) * 60 > 1 and min_over_time(gearshift_queue_depth[2m]) > 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.model }} outrun its engines. Add slots or replicas."

      # Clients' own mistakes do not count as failures.
      - alert: GearshiftRequestsFailing
        expr: |
          sum by (instance, model) (rate(gearshift_requests_total{outcome=~"queue_.*|insufficient_memory|engine_unavailable|internal_error"}[5m]))
            > 0.05 * sum by (instance, model) (rate(gearshift_requests_total[5m]))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of requests for {{ $labels.model }} fail. The log gives each one's cause."

      # vLLM fills a card by design, so the mark is below the reserve that Gearshift leaves free.
      - alert: GearshiftLowHeadroom
        expr: gearshift_device_memory_free_bytes < 256 * 2^20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} has {{ $value | humanize1024 }}B free. See what else uses it."

      - alert: GearshiftSpill
        expr: gearshift_variant_spilled_bytes > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.variant }} of {{ $labels.model }} has {{ $value | humanize1024 }}B of weights
            in RAM. `gearshift plan` shows what would fit.

      - alert: GearshiftSwitchingTooOften
        expr: sum by (instance, model) (increase(gearshift_switches_total[15m])) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps changing engine. Make room for both, or remove one."
