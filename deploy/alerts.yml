# Prometheus alert rules. docs/operations.md says what to do about each.
groups:
  - name: rollstitch
    rules:
      - alert: RollstitchMaskRateHigh
        expr: >
          sum by (job) (rate(rollstitch_seals_total{outcome="masked"}[15m]))
          / sum by (job) (rate(rollstitch_seals_total[15m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of sealed rollouts are masked"
      - alert: RollstitchDeliveredFractionLow
        expr: >
          sum by (job) (rate(rollstitch_tokens_delivered_total[15m]))
          / sum by (job) (rate(rollstitch_tokens_sealed_total[15m])) < 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of generated tokens reach the trainer"
      - alert: RollstitchEventLoopLagging
        expr: histogram_quantile(0.99, rate(rollstitch_event_loop_lag_seconds_bucket[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} wakes {{ $value | humanizeDuration }} late at p99"
      - alert: RollstitchQueueDeep
        # Half of the default --max-queue.
        expr: sum by (job, instance) (avg_over_time(rollstitch_queue_depth[5m])) > 512
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanize }} jobs queued"
      - alert: RollstitchServerErrors
        expr: sum by (job, instance, status) (rate(rollstitch_requests_total{status=~"5.."}[5m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is answering {{ $labels.status }}"
  - name: rollstitch-proxy
    rules:
      - alert: RollstitchUpstreamDown
        expr: min by (job, upstream) (rollstitch_upstream_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.upstream }} is dead"
      - alert: RollstitchCallsNotCaptured
        expr: >
          sum by (job) (rate(rollstitch_calls_total{outcome!="captured"}[15m]))
          / sum by (job) (rate(rollstitch_calls_total[15m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of model calls are refused, cancelled or lost"
