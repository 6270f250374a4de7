# docs/monitoring.md has a runbook entry for each alert. Schedulers must be scraped as the job `phalanx`, and
# gateways as the job `phalanx-gateway`.
groups:
  - name: phalanx
    rules:
      - alert: PhalanxNoReplicaReady
        # The replicas of `serve --data-parallel-size` are known only through their gateway.
        expr: |
          absent(phalanx_ready{job="phalanx"} == 1)
            unless on () phalanx_gateway_replicas{job="phalanx-gateway", state="ready"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica is ready.
          runbook: docs/monitoring.md#phalanxnoreplicaready

      - alert: PhalanxSchedulerDown
        expr: up{job="phalanx"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          runbook: docs/monitoring.md#phalanxschedulerdown

      - alert: PhalanxReplicaNotReady
        expr: phalanx_ready{job="phalanx"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not been ready for 10 minutes."
          runbook: docs/monitoring.md#phalanxreplicanotready

      - alert: PhalanxRepeatedFaults
        # increase() extrapolates, and makes a little over 2 of two faults.
        expr: sum by (instance) (increase(phalanx_faults_total{job="phalanx"}[30m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost its group three times or more in 30 minutes."
          runbook: docs/monitoring.md#phalanxrepeatedfaults

      - alert: PhalanxDamagedWeights
        expr: sum by (instance) (increase(phalanx_silent_faults_total{job="phalanx", cause="damaged_weights"}[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: "A rank of {{ $labels.instance }} had damaged weights."
          runbook: docs/monitoring.md#phalanxdamagedweights

      - alert: PhalanxDamagedCache
        expr: sum by (instance) (increase(phalanx_silent_faults_total{job="phalanx", cause="damaged_cache"}[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: "A rank of {{ $labels.instance }} had a damaged KV cache."
          runbook: docs/monitoring.md#phalanxdamagedcache

      - alert: PhalanxDamagedMirror
        expr: sum by (instance) (increase(phalanx_silent_faults_total{job="phalanx", cause="damaged_mirror"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The KV mirror of {{ $labels.instance }} had a damaged page."
          runbook: docs/monitoring.md#phalanxdamagedmirror

      - alert: PhalanxWrongResult
        expr: sum by (instance) (increase(phalanx_silent_faults_total{job="phalanx", cause="wrong_result"}[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: "A rank of {{ $labels.instance }} computed a wrong result."
          runbook: docs/monitoring.md#phalanxwrongresult

      - alert: PhalanxSlowRank
        expr: |
          sum by (instance) (increase(phalanx_silent_faults_total{job="phalanx", cause="slow"}[1h])) > 0
            or max by (instance) (phalanx_rank_slow{job="phalanx"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a slow rank, or has just replaced one."
          runbook: docs/monitoring.md#phalanxslowrank

      - alert: PhalanxDegraded
        expr: phalanx_rank_missing{job="phalanx"} == 1 and on (instance) phalanx_degraded{job="phalanx"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves without rank {{ $labels.rank }}."
          runbook: docs/monitoring.md#phalanxdegraded

      - alert: PhalanxStandbyMissing
        expr: phalanx_standbys_ready{job="phalanx"} < phalanx_standbys_configured{job="phalanx"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is short of a standby."
          runbook: docs/monitoring.md#phalanxstandbymissing

      - alert: PhalanxRequestsFailing
        expr: |
          sum by (instance) (rate(phalanx_requests_total{job=~"phalanx(-gateway)?", outcome=~"failed|not_finite"}[5m]))
            / sum by (instance) (rate(phalanx_requests_total{job=~"phalanx(-gateway)?"}[5m])) > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails over 1% of its requests."
          runbook: docs/monitoring.md#phalanxrequestsfailing

      - alert: PhalanxRequestQuarantined
        expr: sum by (instance) (increase(phalanx_requests_total{job=~"phalanx(-gateway)?", outcome="quarantined"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A request crashes the shards of {{ $labels.instance }}."
          runbook: docs/monitoring.md#phalanxrequestquarantined

      - alert: PhalanxOverloaded
        expr: sum by (instance) (rate(phalanx_requests_total{job=~"phalanx(-gateway)?", outcome="overloaded"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses requests because its queue is full."
          runbook: docs/monitoring.md#phalanxoverloaded

      - alert: PhalanxSlowFirstToken
        expr: |
          histogram_quantile(
            0.95, sum by (instance, le) (rate(vllm:time_to_first_token_seconds_bucket{job=~"phalanx(-gateway)?"}[5m]))
          ) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests to {{ $labels.instance }} wait 10 s for a first token."
          runbook: docs/monitoring.md#phalanxslowfirsttoken

      - alert: PhalanxKvCacheThrashing
        expr: rate(vllm:num_preemptions_total{job="phalanx"}[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps preempting requests for lack of KV cache."
          runbook: docs/monitoring.md#phalanxkvcachethrashing

      - alert: PhalanxNoGatewayReady
        expr: count(up{job="phalanx-gateway"}) unless on () phalanx_gateway_ready{job="phalanx-gateway"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No gateway is ready."
          runbook: docs/monitoring.md#phalanxnogatewayready

      - alert: PhalanxGatewayDown
        expr: up{job="phalanx-gateway"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          runbook: docs/monitoring.md#phalanxgatewaydown

      - alert: PhalanxReplicaUnreachable
        expr: phalanx_gateway_replica_up{job="phalanx-gateway"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use the replica {{ $labels.replica }}."
          runbook: docs/monitoring.md#phalanxreplicaunreachable

      - alert: PhalanxRepeatedReplicaLosses
        expr: increase(phalanx_gateway_replica_losses_total{job="phalanx-gateway"}[30m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost a replica three times or more in 30 minutes."
          runbook: docs/monitoring.md#phalanxrepeatedreplicalosses

      - alert: PhalanxKvStoreDown
        expr: |
          phalanx_kv_store_up{job="phalanx"} < phalanx_kv_store_configured{job="phalanx"}
            and on (instance) phalanx_ready{job="phalanx"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the KV store."
          runbook: docs/monitoring.md#phalanxkvstoredown

      - alert: PhalanxKvStoreFailing
        expr: |
          rate(phalanx_kv_store_errors_total{job="phalanx"}[5m])
            + rate(phalanx_kv_store_timeouts_total{job="phalanx"}[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The KV store keeps failing or delaying {{ $labels.instance }}."
          runbook: docs/monitoring.md#phalanxkvstorefailing

      - alert: PhalanxKvStoreDamaged
        expr: increase(phalanx_kv_store_rejected_values_total{job="phalanx"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The KV store gave {{ $labels.instance }} a value that failed authentication."
          runbook: docs/monitoring.md#phalanxkvstoredamaged

      - alert: PhalanxKvStoreRecalled
        expr: max(increase(phalanx_kv_store_recalls_total{job="phalanx"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The KV store's contents were given up after a silent fault."
          runbook: docs/monitoring.md#phalanxkvstorerecalled
