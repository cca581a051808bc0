# docs/runbook.md describes the response to each alert.
#
# A baseline covers one day of the same model's live traffic, offset by 30 minutes, so that a
# regression can alert before it enters the baseline. `for` is longer than the five-minute window,
# so that a single request cannot fire an alert.
groups:
  - name: dragoman
    interval: 1m
    rules:
      - record: dragoman:live_sentences:increase5m
        expr: |
          sum by (namespace, job, model, language_pair) (
            increase(dragoman_output_length_ratio_count{traffic="live"}[5m]))
      - record: dragoman:live_length_ratios:increase5m
        expr: |
          sum by (namespace, job, model, language_pair) (
            increase(dragoman_output_length_ratio_sum{traffic="live"}[5m]))
      - record: dragoman:live_empty_outputs:increase5m
        expr: |
          sum by (namespace, job, model, language_pair) (
            increase(dragoman_empty_outputs_total{traffic="live"}[5m]))
      - record: dragoman:live_low_coverage_outputs:increase5m
        expr: |
          sum by (namespace, job, model, language_pair) (
            increase(dragoman_low_coverage_outputs_total{traffic="live"}[5m]))

      # A window with fewer than 50 sentences, or 20 requests, is too small a sample.
      - record: dragoman:live_length_ratio:mean5m
        expr: dragoman:live_length_ratios:increase5m / (dragoman:live_sentences:increase5m >= 50)
      - record: dragoman:live_empty_share:mean5m
        expr: dragoman:live_empty_outputs:increase5m / (dragoman:live_sentences:increase5m >= 50)
      - record: dragoman:live_low_coverage_share:mean5m
        expr: |
          dragoman:live_low_coverage_outputs:increase5m
          / (dragoman:live_sentences:increase5m >= 50)
      - record: dragoman:live_request_seconds:p95_5m
        expr: |
          histogram_quantile(0.95, sum by (namespace, job, model, strategy, le) (
            rate(dragoman_request_seconds_bucket{traffic="live"}[5m])))
          and sum by (namespace, job, model, strategy) (
            increase(dragoman_request_seconds_count{traffic="live"}[5m])) >= 20

      # Baselines are medians, so an incident shorter than half a day does not shift them.
      - record: dragoman:live_length_ratio:baseline
        expr: quantile_over_time(0.5, dragoman:live_length_ratio:mean5m[1d] offset 30m)
      - record: dragoman:live_empty_share:baseline
        expr: quantile_over_time(0.5, dragoman:live_empty_share:mean5m[1d] offset 30m)
      - record: dragoman:live_low_coverage_share:baseline
        expr: quantile_over_time(0.5, dragoman:live_low_coverage_share:mean5m[1d] offset 30m)
      - record: dragoman:live_request_seconds:baseline
        expr: quantile_over_time(0.5, dragoman:live_request_seconds:p95_5m[1d] offset 30m)

      - alert: DragomanEmptyOutputs
        expr: |
          dragoman:live_empty_share:mean5m > 0.02
          unless dragoman:live_empty_share:mean5m <= 3 * dragoman:live_empty_share:baseline
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} writes nothing for {{ $value | humanizePercentage }} of sentences"

      - alert: DragomanLowCoverage
        expr: |
          dragoman:live_low_coverage_share:mean5m > 0.05
          unless dragoman:live_low_coverage_share:mean5m
            <= 3 * dragoman:live_low_coverage_share:baseline
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} omits or invents text in {{ $value | humanizePercentage }} of sentences"

      - alert: DragomanLengthRatioDrift
        expr: |
          (dragoman:live_length_ratio:mean5m / dragoman:live_length_ratio:baseline) < 0.8
          or (dragoman:live_length_ratio:mean5m / dragoman:live_length_ratio:baseline) > 1.25
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Outputs of {{ $labels.model }} have {{ $value | humanizePercentage }} of their usual length"

      # INTERNAL is a server error regardless of the request, so it has no baseline. Rejections and
      # missed deadlines are excluded, because analysis traffic can cause its own.
      - alert: DragomanErrors
        expr: |
          (sum by (namespace, job, model) (
            increase(dragoman_requests_total{method=~"Translate.*", status="INTERNAL"}[5m])) >= 3)
          / sum by (namespace, job, model) (
            increase(dragoman_requests_total{method=~"Translate.*", status=~"OK|INTERNAL"}[5m]))
          > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of translations by {{ $labels.model }} fail"

      - alert: DragomanSlow
        expr: |
          dragoman:live_request_seconds:p95_5m > 0.5
          and dragoman:live_request_seconds:p95_5m > 3 * dragoman:live_request_seconds:baseline
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} with {{ $labels.strategy }} search takes over three times as long as usual"

      # Uses the queue time of live requests, because the queue gauge includes analysis traffic.
      - alert: DragomanSaturated
        expr: |
          histogram_quantile(0.9, sum by (namespace, job, le) (
            rate(dragoman_queue_seconds_bucket{traffic="live"}[5m])))
          > max by (namespace, job) (dragoman_max_queue_seconds) / 2
          and sum by (namespace, job) (
            increase(dragoman_queue_seconds_count{traffic="live"}[5m])) >= 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests wait for over half of the time past which they are refused

      - alert: DragomanReloadFailed
        expr: sum by (namespace, job, part) (increase(dragoman_reloads_total{outcome="failed"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "New {{ $labels.part }} were refused, and a pod that restarts may not come up"

      - alert: DragomanDown
        expr: |
          max by (namespace, job) (max_over_time(dragoman_max_queue_seconds[6h]))
          unless max by (namespace, job) (dragoman_max_queue_seconds)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica answers Prometheus
