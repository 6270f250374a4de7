# For `promtool test rules`. Replica a has each trouble, and replica b comes close to it.
rule_files:
  - ../../../deploy/monitoring/alerts.yml
evaluation_interval: 1m

tests:
  - name: readiness
    interval: 1m
    input_series:
      - {series: 'phalanx_ready{job="phalanx", instance="a"}', values: 1 0x20}
      - {series: 'phalanx_ready{job="phalanx", instance="b"}', values: 1 0 1x10 0x8}
    promql_expr_test:
      - {expr: &firing 'count by (alertname, instance) (ALERTS{alertstate="firing"})', eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 12m
        exp_samples: [{labels: '{alertname="PhalanxReplicaNotReady", instance="a"}', value: 1}]
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="PhalanxReplicaNotReady", instance="a"}', value: 1}
          - {labels: '{alertname="PhalanxNoReplicaReady"}', value: 1}

  - name: no scheduler can be scraped
    interval: 1m
    input_series:
      - {series: 'up{job="phalanx", instance="a"}', values: 0x5}
      - {series: 'up{job="other", instance="b"}', values: 0x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="PhalanxSchedulerDown", instance="a"}', value: 1}
          - {labels: '{alertname="PhalanxNoReplicaReady"}', value: 1}

  - name: trouble in a replica that is ready
    interval: 1m
    input_series:
      - {series: 'phalanx_ready{job="phalanx", instance="a"}', values: 1x30}
      - {series: 'phalanx_faults_total{job="phalanx", instance="a", cause="exited"}', values: 0x5 1x5 2x20}
      - {series: 'phalanx_faults_total{job="phalanx", instance="a", cause="frozen"}', values: 0x15 1x15}
      - {series: 'phalanx_faults_total{job="phalanx", instance="b", cause="exited"}', values: 0x5 1x5 2x20}
      - {series: 'phalanx_degraded{job="phalanx", instance="a"}', values: 1x30}
      - {series: 'phalanx_degraded{job="phalanx", instance="b"}', values: 0x22 1x8}
      - {series: 'phalanx_rank_missing{job="phalanx", instance="a", rank="0"}', values: 0x30}
      - {series: 'phalanx_rank_missing{job="phalanx", instance="a", rank="1"}', values: 1x30}
      - {series: 'phalanx_rank_missing{job="phalanx", instance="b", rank="1"}', values: 0x22 1x8}
      - {series: 'phalanx_standbys_configured{job="phalanx", instance="a"}', values: 1x30}
      - {series: 'phalanx_standbys_configured{job="phalanx", instance="b"}', values: 1x30}
      - {series: 'phalanx_standbys_ready{job="phalanx", instance="a"}', values: 0x30}
      - {series: 'phalanx_standbys_ready{job="phalanx", instance="b"}', values: 1x15 0x15}
      - {series: 'phalanx_requests_total{job="phalanx", instance="a", outcome="ok"}', values: 0+1000x30}
      - {series: 'phalanx_requests_total{job="phalanx", instance="b", outcome="ok"}', values: 0+1000x30}
      - {series: 'phalanx_requests_total{job="phalanx", instance="a", outcome="failed"}', values: 0+20x30}
      - {series: 'phalanx_requests_total{job="phalanx", instance="b", outcome="failed"}', values: 0+5x30}
      - {series: 'phalanx_requests_total{job="phalanx", instance="b", outcome="invalid"}', values: 0+500x30}
      - {series: 'phalanx_requests_total{job="phalanx", instance="a", outcome="quarantined"}', values: 0x20 1x10}
      - {series: 'phalanx_requests_total{job="phalanx", instance="b", outcome="quarantined"}', values: 0 1x30}
      - {series: 'phalanx_requests_total{job="phalanx", instance="a", outcome="overloaded"}', values: 0+9x30}
      - {series: 'phalanx_requests_total{job="phalanx", instance="b", outcome="overloaded"}', values: 0x22 500x8}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="phalanx", instance="a", le="10.0"}', values: 0+90x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="phalanx", instance="a", le="20.0"}', values: 0+100x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="phalanx", instance="a", le="+Inf"}', values: 0+100x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="phalanx", instance="b", le="10.0"}', values: 0+97x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="phalanx", instance="b", le="20.0"}', values: 0+100x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="phalanx", instance="b", le="+Inf"}', values: 0+100x30}
      - {series: 'vllm:num_preemptions_total{job="phalanx", instance="a"}', values: 0+10x30}
      - {series: 'vllm:num_preemptions_total{job="phalanx", instance="b"}', values: 0+3x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: [{labels: '{alertname="PhalanxRequestQuarantined", instance="b"}', value: 1}]}
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="PhalanxRepeatedFaults", instance="a"}', value: 1}
          - {labels: '{alertname="PhalanxDegraded", instance="a"}', value: 1}
          - {labels: '{alertname="PhalanxStandbyMissing", instance="a"}', value: 1}
          - {labels: '{alertname="PhalanxRequestsFailing", instance="a"}', value: 1}
          - {labels: '{alertname="PhalanxRequestQuarantined", instance="a"}', value: 1}
          - {labels: '{alertname="PhalanxOverloaded", instance="a"}', value: 1}
          - {labels: '{alertname="PhalanxSlowFirstToken", instance="a"}', value: 1}
          - {labels: '{alertname="PhalanxKvCacheThrashing", instance="a"}', value: 1}

  - name: silent faults, each in a replica named for it
    interval: 1m
    input_series:
      - {series: 'phalanx_ready{job="phalanx", instance="a"}', values: 1x90}
      - {series: 'phalanx_silent_faults_total{job="phalanx", instance="damaged_weights", cause="damaged_weights"}', values: 0x5 1x85}
      - {series: 'phalanx_silent_faults_total{job="phalanx", instance="damaged_cache", cause="damaged_cache"}', values: 0x5 1x85}
      - {series: 'phalanx_silent_faults_total{job="phalanx", instance="damaged_mirror", cause="damaged_mirror"}', values: 0x5 1x85}
      - {series: 'phalanx_silent_faults_total{job="phalanx", instance="wrong_result", cause="wrong_result"}', values: 0x5 1x85}
      - {series: 'phalanx_silent_faults_total{job="phalanx", instance="slow", cause="slow"}', values: 0x5 1x85}
      - {series: 'phalanx_rank_slow{job="phalanx", instance="a", rank="0"}', values: 0x90}
      - {series: 'phalanx_rank_slow{job="phalanx", instance="a", rank="1"}', values: 0x70 1x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="PhalanxDamagedWeights", instance="damaged_weights"}', value: 1}
          - {labels: '{alertname="PhalanxDamagedCache", instance="damaged_cache"}', value: 1}
          - {labels: '{alertname="PhalanxDamagedMirror", instance="damaged_mirror"}', value: 1}
          - {labels: '{alertname="PhalanxWrongResult", instance="wrong_result"}', value: 1}
          - {labels: '{alertname="PhalanxSlowRank", instance="slow"}', value: 1}
      - {expr: *firing, eval_time: 80m, exp_samples: [{labels: '{alertname="PhalanxSlowRank", instance="a"}', value: 1}]}

  - name: gateways, whose replicas are not scraped
    interval: 1m
    input_series:
      - {series: 'up{job="phalanx-gateway", instance="a"}', values: 1x30}
      - {series: 'up{job="phalanx-gateway", instance="b"}', values: 1x20 0x10}
      - {series: 'phalanx_gateway_ready{job="phalanx-gateway", instance="a"}', values: 1x25 0x5}
      - {series: 'phalanx_gateway_replicas{job="phalanx-gateway", instance="a", state="ready"}', values: 1x25 0x5}
      - {series: 'phalanx_gateway_replica_up{job="phalanx-gateway", instance="a", replica="x"}', values: 1x5 0x10 1x15}
      - {series: 'phalanx_gateway_replica_up{job="phalanx-gateway", instance="b", replica="x"}', values: 1x12 0x3 1x15}
      - {series: 'phalanx_gateway_replica_losses_total{job="phalanx-gateway", instance="a"}', values: 0x5 1x5 2x5 3x15}
      - {series: 'phalanx_gateway_replica_losses_total{job="phalanx-gateway", instance="b"}', values: 0x5 1x5 2x20}
      - {series: 'phalanx_requests_total{job="phalanx-gateway", instance="a", outcome="quarantined"}', values: 0x20 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: []}
      - {expr: *firing, eval_time: 15m, exp_samples: [{labels: '{alertname="PhalanxReplicaUnreachable", instance="a"}', value: 1}]}
      - expr: *firing
        eval_time: 29m
        exp_samples:
          - {labels: '{alertname="PhalanxNoReplicaReady"}', value: 1}
          - {labels: '{alertname="PhalanxNoGatewayReady"}', value: 1}
          - {labels: '{alertname="PhalanxGatewayDown", instance="b"}', value: 1}
          - {labels: '{alertname="PhalanxRepeatedReplicaLosses", instance="a"}', value: 1}
          - {labels: '{alertname="PhalanxRequestQuarantined", instance="a"}', value: 1}

  - name: a KV store, which replica b does not have
    interval: 1m
    input_series:
      - {series: 'phalanx_ready{job="phalanx", instance="a"}', values: 1x30}
      - {series: 'phalanx_ready{job="phalanx", instance="b"}', values: 1x30}
      - {series: 'phalanx_kv_store_configured{job="phalanx", instance="a"}', values: 1x30}
      - {series: 'phalanx_kv_store_configured{job="phalanx", instance="b"}', values: 0x30}
      - {series: 'phalanx_kv_store_up{job="phalanx", instance="a"}', values: 1x10 0x20}
      - {series: 'phalanx_kv_store_up{job="phalanx", instance="b"}', values: 0x30}
      - {series: 'phalanx_kv_store_errors_total{job="phalanx", instance="a"}', values: 0+4x30}
      - {series: 'phalanx_kv_store_timeouts_total{job="phalanx", instance="a"}', values: 0+4x30}
      - {series: 'phalanx_kv_store_rejected_values_total{job="phalanx", instance="a"}', values: 0x15 1x15}
      - {series: 'phalanx_kv_store_recalls_total{job="phalanx", instance="a"}', values: 0x15 1x15}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="PhalanxKvStoreDown", instance="a"}', value: 1}
          - {labels: '{alertname="PhalanxKvStoreFailing", instance="a"}', value: 1}
          - {labels: '{alertname="PhalanxKvStoreDamaged", instance="a"}', value: 1}
          - {labels: '{alertname="PhalanxKvStoreRecalled"}', value: 1}
