# promtool test rules deploy/rules_test.yml
# Samples are one minute apart. Regressions start at 60m, after an hour of baseline data.
rule_files: [helm/dragoman/files/rules.yml]
evaluation_interval: 1m
tests:
  - name: outputs that shrink or grow, against each model's own length
    interval: 1m
    input_series:
      - {series: 'dragoman_output_length_ratio_count{model="shrinks",traffic="live"}', values: 0+100x120}
      - {series: 'dragoman_output_length_ratio_sum{model="shrinks",traffic="live"}', values: 0+100x60 6050+50x59}
      - {series: 'dragoman_output_length_ratio_count{model="grows",traffic="live"}', values: 0+100x120}
      - {series: 'dragoman_output_length_ratio_sum{model="grows",traffic="live"}', values: 0+100x60 6200+200x59}
      # None of these may alert.
      - {series: 'dragoman_output_length_ratio_count{model="always-terse",traffic="live"}', values: 0+100x120}
      - {series: 'dragoman_output_length_ratio_sum{model="always-terse",traffic="live"}', values: 0+30x120}
      - {series: 'dragoman_output_length_ratio_count{model="always-terse",traffic="study"}', values: 0x60 900+900x59}
      - {series: 'dragoman_output_length_ratio_sum{model="always-terse",traffic="study"}', values: 0x120}
      - {series: 'dragoman_output_length_ratio_count{model="shadow",traffic="shadow"}', values: 0+100x120}
      - {series: 'dragoman_output_length_ratio_sum{model="shadow",traffic="shadow"}', values: 0+100x60 6050+50x59}
      - {series: 'dragoman_output_length_ratio_count{model="rare",traffic="live"}', values: 0+2x120}
      - {series: 'dragoman_output_length_ratio_sum{model="rare",traffic="live"}', values: 0+2x60 121+1x59}
      - {series: 'dragoman_output_length_ratio_count{model="one-outlier",traffic="live"}', values: 0+100x120}
      - {series: 'dragoman_output_length_ratio_sum{model="one-outlier",traffic="live"}', values: 0+100x69 7900+100x50}
      - {series: 'dragoman_output_length_ratio_count{model="restarted",traffic="live"}', values: 0+100x60 0+100x59}
      - {series: 'dragoman_output_length_ratio_sum{model="restarted",traffic="live"}', values: 0+100x60 0+100x59}
    alert_rule_test:
      - {alertname: DragomanLengthRatioDrift, eval_time: 60m, exp_alerts: []}
      - alertname: DragomanLengthRatioDrift
        eval_time: 74m
        exp_alerts: &drifted
          - exp_labels: {severity: critical, model: shrinks}
            exp_annotations: {summary: Outputs of shrinks have 50% of their usual length}
          - exp_labels: {severity: critical, model: grows}
            exp_annotations: {summary: Outputs of grows have 200% of their usual length}
      - {alertname: DragomanLengthRatioDrift, eval_time: 120m, exp_alerts: *drifted}

  - name: empty outputs
    interval: 1m
    input_series:
      - {series: 'dragoman_output_length_ratio_count{model="breaks",traffic="live"}', values: 0+100x90}
      - {series: 'dragoman_empty_outputs_total{model="breaks",traffic="live"}', values: 0x60 10+10x29}
      - {series: 'dragoman_output_length_ratio_count{model="new",traffic="live"}', values: _x60 0+100x30}
      - {series: 'dragoman_empty_outputs_total{model="new",traffic="live"}', values: _x60 0+50x30}
      # None of these may alert.
      - {series: 'dragoman_output_length_ratio_count{model="as-ever",traffic="live"}', values: 0+100x90}
      - {series: 'dragoman_empty_outputs_total{model="as-ever",traffic="live"}', values: 0+5x90}
      - {series: 'dragoman_output_length_ratio_count{model="studied",traffic="live"}', values: 0+100x90}
      - {series: 'dragoman_empty_outputs_total{model="studied",traffic="live"}', values: 0x60 1+1x29}
      - {series: 'dragoman_output_length_ratio_count{model="studied",traffic="study"}', values: 0x60 100+100x29}
      - {series: 'dragoman_empty_outputs_total{model="studied",traffic="study"}', values: 0x60 50+50x29}
    alert_rule_test:
      - {alertname: DragomanEmptyOutputs, eval_time: 60m, exp_alerts: []}
      - alertname: DragomanEmptyOutputs
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: critical, model: breaks}
            exp_annotations: {summary: breaks writes nothing for 10% of sentences}
          - exp_labels: {severity: critical, model: new}
            exp_annotations: {summary: new writes nothing for 50% of sentences}

  - name: outputs that omit or invent text
    interval: 1m
    input_series:
      - {series: 'dragoman_output_length_ratio_count{model="breaks",traffic="live"}', values: 0+100x90}
      - {series: 'dragoman_low_coverage_outputs_total{model="breaks",traffic="live"}', values: 0+1x60 80+20x29}
      # None of these may alert.
      - {series: 'dragoman_output_length_ratio_count{model="always-weak",traffic="live"}', values: 0+100x90}
      - {series: 'dragoman_low_coverage_outputs_total{model="always-weak",traffic="live"}', values: 0+15x90}
      - {series: 'dragoman_output_length_ratio_count{model="below-limit",traffic="live"}', values: 0+100x90}
      - {series: 'dragoman_low_coverage_outputs_total{model="below-limit",traffic="live"}', values: 0x60 4+4x29}
      - {series: 'dragoman_output_length_ratio_count{model="below-limit",traffic="study"}', values: 0x60 100+100x29}
      - {series: 'dragoman_low_coverage_outputs_total{model="below-limit",traffic="study"}', values: 0x60 90+90x29}
    alert_rule_test:
      - {alertname: DragomanLowCoverage, eval_time: 60m, exp_alerts: []}
      - alertname: DragomanLowCoverage
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: critical, model: breaks}
            exp_annotations: {summary: breaks omits or invents text in 20% of sentences}

  - name: the server's failures, and not its callers'
    interval: 1m
    input_series:
      - {series: 'dragoman_requests_total{method="Translate",model="fails",status="OK"}', values: 0+90x30}
      - {series: 'dragoman_requests_total{method="TranslateStreamItem",model="fails",status="INTERNAL"}', values: 0+10x30}
      # None of these may alert.
      - {series: 'dragoman_requests_total{method="Translate",model="sound",status="OK"}', values: 0+1000x30}
      - {series: 'dragoman_requests_total{method="Translate",model="sound",status="INTERNAL"}', values: 0+1x30}
      - {series: 'dragoman_requests_total{method="Translate",model="sound",status="INVALID_ARGUMENT"}', values: 0+500x30}
      - {series: 'dragoman_requests_total{method="Translate",model="sound",status="DEADLINE_EXCEEDED"}', values: 0+500x30}
      - {series: 'dragoman_requests_total{method="Translate",model="sound",status="RESOURCE_EXHAUSTED"}', values: 0+500x30}
      - {series: 'dragoman_requests_total{method="Score",model="sound",status="INTERNAL"}', values: 0+500x30}
    alert_rule_test:
      - alertname: DragomanErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, model: fails}
            exp_annotations: {summary: 10% of translations by fails fail}

  - name: latency
    interval: 1m
    input_series:
      - {series: 'dragoman_request_seconds_bucket{model="slows",strategy="beam",traffic="live",le="0.1"}', values: 0+60x60 3600x29}
      - {series: 'dragoman_request_seconds_bucket{model="slows",strategy="beam",traffic="live",le="5"}', values: 0+60x90}
      - {series: 'dragoman_request_seconds_bucket{model="slows",strategy="beam",traffic="live",le="+Inf"}', values: 0+60x90}
      - {series: 'dragoman_request_seconds_count{model="slows",strategy="beam",traffic="live"}', values: 0+60x90}
      # Neither of these may alert.
      - {series: 'dragoman_request_seconds_bucket{model="large",strategy="beam",traffic="live",le="0.1"}', values: 0x90}
      - {series: 'dragoman_request_seconds_bucket{model="large",strategy="beam",traffic="live",le="5"}', values: 0+60x90}
      - {series: 'dragoman_request_seconds_bucket{model="large",strategy="beam",traffic="live",le="+Inf"}', values: 0+60x90}
      - {series: 'dragoman_request_seconds_count{model="large",strategy="beam",traffic="live"}', values: 0+60x90}
      - {series: 'dragoman_request_seconds_bucket{model="slows",strategy="exact",traffic="study",le="0.1"}', values: 0+60x60 3600x29}
      - {series: 'dragoman_request_seconds_bucket{model="slows",strategy="exact",traffic="study",le="5"}', values: 0+60x90}
      - {series: 'dragoman_request_seconds_bucket{model="slows",strategy="exact",traffic="study",le="+Inf"}', values: 0+60x90}
      - {series: 'dragoman_request_seconds_count{model="slows",strategy="exact",traffic="study"}', values: 0+60x90}
    alert_rule_test:
      - {alertname: DragomanSlow, eval_time: 60m, exp_alerts: []}
      - alertname: DragomanSlow
        eval_time: 85m
        exp_alerts:
          - exp_labels: {severity: warning, model: slows, strategy: beam}
            exp_annotations: {summary: slows with beam search takes over three times as long as usual}

  - name: saturation
    interval: 1m
    input_series:
      - {series: 'dragoman_max_queue_seconds{job="full"}', values: 2x30}
      - {series: 'dragoman_queue_seconds_bucket{job="full",traffic="live",le="1"}', values: 0+30x30}
      - {series: 'dragoman_queue_seconds_bucket{job="full",traffic="live",le="2.5"}', values: 0+60x30}
      - {series: 'dragoman_queue_seconds_bucket{job="full",traffic="live",le="+Inf"}', values: 0+60x30}
      - {series: 'dragoman_queue_seconds_count{job="full",traffic="live"}', values: 0+60x30}
      # Neither of these may alert.
      - {series: 'dragoman_max_queue_seconds{job="patient"}', values: 60x30}
      - {series: 'dragoman_queue_seconds_bucket{job="patient",traffic="live",le="1"}', values: 0+30x30}
      - {series: 'dragoman_queue_seconds_bucket{job="patient",traffic="live",le="2.5"}', values: 0+60x30}
      - {series: 'dragoman_queue_seconds_bucket{job="patient",traffic="live",le="+Inf"}', values: 0+60x30}
      - {series: 'dragoman_queue_seconds_count{job="patient",traffic="live"}', values: 0+60x30}
      - {series: 'dragoman_max_queue_seconds{job="studied"}', values: 2x30}
      - {series: 'dragoman_queue_seconds_bucket{job="studied",traffic="study",le="1"}', values: 0x30}
      - {series: 'dragoman_queue_seconds_bucket{job="studied",traffic="study",le="2.5"}', values: 0+60x30}
      - {series: 'dragoman_queue_seconds_bucket{job="studied",traffic="study",le="+Inf"}', values: 0+60x30}
      - {series: 'dragoman_queue_seconds_count{job="studied",traffic="study"}', values: 0+60x30}
    alert_rule_test:
      - alertname: DragomanSaturated
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: full}
            exp_annotations: {summary: Requests wait for over half of the time past which they are refused}

  - name: a failed reload, and not a good one
    interval: 1m
    input_series:
      - {series: 'dragoman_reloads_total{part="models",outcome="failed"}', values: 0x10 1x70}
      - {series: 'dragoman_reloads_total{part="keys",outcome="failed"}', values: 0x80}
      - {series: 'dragoman_reloads_total{part="keys",outcome="done"}', values: 0x10 1x70}
    alert_rule_test:
      - {alertname: DragomanReloadFailed, eval_time: 10m, exp_alerts: []}
      - alertname: DragomanReloadFailed
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, part: models}
            exp_annotations: {summary: "New models were refused, and a pod that restarts may not come up"}
      - {alertname: DragomanReloadFailed, eval_time: 80m, exp_alerts: []}

  - name: the loss of every replica, and not of one
    interval: 1m
    input_series:
      - {series: 'dragoman_max_queue_seconds{job="gone",instance="a"}', values: 2x10 stale}
      - {series: 'dragoman_max_queue_seconds{job="rolled",instance="a"}', values: 2x10 stale}
      - {series: 'dragoman_max_queue_seconds{job="rolled",instance="b"}', values: _x9 2x20}
    alert_rule_test:
      - alertname: DragomanDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: gone}
            exp_annotations: {summary: No replica answers Prometheus}
