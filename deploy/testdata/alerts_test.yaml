# For promtool test rules. Unless a test says otherwise, both intervals are Prometheus's default.
rule_files: [../prometheus-alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a healthy service
    interval: 1m
    input_series:
      - series: 'protoguard_decisions_total{job="shop", method="/m", rule="per-ip", result="allowed", reason="", shadow="false", degraded="false"}'
        values: 0+100x30
      - series: 'protoguard_decisions_total{job="shop", method="/m", rule="per-ip", result="refused", reason="RATE_LIMITED", shadow="false", degraded="false"}'
        values: 0+5x30
      - series: 'protoguard_store_errors_total{job="shop"}'
        values: 3x30
      - series: 'protoguard_incidents_total{job="shop", method="/m", rule="old", incident="lease_lost"}'
        values: 1x30
      - series: 'protoguard_wait_duration_seconds_bucket{job="shop", rule="account", shadow="false", le="1"}'
        values: 0+100x30
      - series: 'protoguard_wait_duration_seconds_bucket{job="shop", rule="account", shadow="false", le="+Inf"}'
        values: 0+100x30
    promql_expr_test:
      - expr: count by (alertname, rule) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: every trouble
    interval: 1m
    input_series:
      - series: 'protoguard_decisions_total{job="shop", method="/m", rule="per-ip", result="allowed", reason="", shadow="false", degraded="false"}'
        values: 0+100x30
      - series: 'protoguard_decisions_total{job="shop", method="/m", rule="per-ip", result="refused", reason="RATE_LIMITED", shadow="false", degraded="false"}'
        values: 0+50x30
      - series: 'protoguard_decisions_total{job="shop", method="/m", rule="local", result="allowed", reason="", shadow="false", degraded="true"}'
        values: 0+1x30
      - series: 'protoguard_decisions_total{job="shop", method="/m", rule="strict", result="refused", reason="STORE_UNAVAILABLE", shadow="false", degraded="false"}'
        values: 0+1x30
      - series: 'protoguard_decisions_total{job="shop", method="/m", rule="new", result="refused", reason="RATE_LIMITED", shadow="true", degraded="false"}'
        values: 0+1x30
      - series: 'protoguard_decisions_total{job="shop", method="/m", rule="pay", result="allowed", reason="", shadow="false", degraded="false"}'
        values: 0+100x30
      - series: 'protoguard_decisions_total{job="shop", method="/m", rule="pay", result="refused", reason="IDEMPOTENCY_OUTCOME_UNKNOWN", shadow="false", degraded="false"}'
        values: 1x20 2x10
      - series: 'protoguard_trial_decisions_total{job="shop", rule="per-ip", result="refused"}'
        values: 0+1x30
      - series: 'protoguard_store_errors_total{job="shop"}'
        values: 0+1x30
      - series: 'protoguard_store_shed_total{job="shop"}'
        values: 0+1x30
      - series: 'protoguard_incidents_total{job="shop", method="/m", rule="first", incident="lease_lost"}'
        values: _x22 1x8
      - series: 'protoguard_wait_duration_seconds_bucket{job="shop", rule="account", shadow="false", le="2.5"}'
        values: 0+90x30
      - series: 'protoguard_wait_duration_seconds_bucket{job="shop", rule="account", shadow="false", le="5"}'
        values: 0+100x30
      - series: 'protoguard_wait_duration_seconds_bucket{job="shop", rule="account", shadow="false", le="+Inf"}'
        values: 0+100x30
    promql_expr_test:
      - expr: count by (alertname, rule) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="ProtoguardManyRefusals", rule="per-ip"}', value: 1}
          - {labels: '{alertname="ProtoguardOverloaded"}', value: 1}
          - {labels: '{alertname="ProtoguardRedisFailing"}', value: 1}
          - {labels: '{alertname="ProtoguardFallback", rule="local"}', value: 1}
          - {labels: '{alertname="ProtoguardStoreUnavailable", rule="strict"}', value: 1}
          - {labels: '{alertname="ProtoguardIncident", rule="first"}', value: 1}
          - {labels: '{alertname="ProtoguardOutcomeUnknown", rule="pay"}', value: 1}
          - {labels: '{alertname="ProtoguardLongWaits", rule="account"}', value: 1}
          - {labels: '{alertname="ProtoguardShadowWouldRefuse", rule="new"}', value: 1}
          - {labels: '{alertname="ProtoguardTrialWouldRefuse", rule="per-ip"}', value: 1}

  - name: a first outage from minute 5 to 15, with a missed scrape
    interval: 1m
    input_series:
      - series: 'protoguard_decisions_total{job="shop", method="/m", rule="local", result="allowed", reason="", shadow="false", degraded="true"}'
        values: _x5 1+1x4 _ 7+1x4 11x10
      - series: 'protoguard_decisions_total{job="shop", method="/m", rule="strict", result="refused", reason="STORE_UNAVAILABLE", shadow="false", degraded="false"}'
        values: _x5 1+1x4 _ 7+1x4 11x10
      - series: 'protoguard_store_shed_total{job="shop"}'
        values: _x5 1+1x4 _ 7+1x4 11x10
      - series: 'protoguard_store_errors_total{job="shop"}'
        values: _x5 1+1x4 _ 7+1x4 11x10
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples: [{labels: '{}', value: 4}]
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{}', value: 4}]
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples: [{labels: '{}', value: 4}]
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{}', value: 4}]
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []

  - name: an outage from minute 5, scraped every 15 seconds
    interval: 15s
    input_series:
      - series: 'protoguard_decisions_total{job="shop", method="/m", rule="local", result="allowed", reason="", shadow="false", degraded="true"}'
        values: _x20 1+1x60
      - series: 'protoguard_decisions_total{job="shop", method="/m", rule="strict", result="refused", reason="STORE_UNAVAILABLE", shadow="false", degraded="false"}'
        values: _x20 1+1x60
      - series: 'protoguard_store_shed_total{job="shop"}'
        values: _x20 1+1x60
      - series: 'protoguard_store_errors_total{job="shop"}'
        values: _x20 1+1x60
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples: [{labels: '{}', value: 4}]

  - name: one short failure
    interval: 1m
    input_series:
      - series: 'protoguard_decisions_total{job="shop", method="/m", rule="local", result="allowed", reason="", shadow="false", degraded="true"}'
        values: 0x5 50x15
      - series: 'protoguard_decisions_total{job="shop", method="/m", rule="strict", result="refused", reason="STORE_UNAVAILABLE", shadow="false", degraded="false"}'
        values: 0x5 50x15
      - series: 'protoguard_store_shed_total{job="shop"}'
        values: 0x5 50x15
      - series: 'protoguard_store_errors_total{job="shop"}'
        values: 0x5 50x15
    promql_expr_test:
      - expr: count(max_over_time(ALERTS{alertstate="firing"}[20m]))
        eval_time: 20m
        exp_samples: []

  - name: one short failure, scraped every 15 seconds
    interval: 15s
    input_series:
      - series: 'protoguard_decisions_total{job="shop", method="/m", rule="local", result="allowed", reason="", shadow="false", degraded="true"}'
        values: 0x20 50x60
      - series: 'protoguard_decisions_total{job="shop", method="/m", rule="strict", result="refused", reason="STORE_UNAVAILABLE", shadow="false", degraded="false"}'
        values: 0x20 50x60
      - series: 'protoguard_store_shed_total{job="shop"}'
        values: 0x20 50x60
      - series: 'protoguard_store_errors_total{job="shop"}'
        values: 0x20 50x60
    promql_expr_test:
      - expr: count(max_over_time(ALERTS{alertstate="firing"}[20m]))
        eval_time: 20m
        exp_samples: []

  - name: the ledger is down from minute 5 to 15, seen by one replica of two
    interval: 1m
    input_series:
      - series: 'protoguard_ledger_errors_total{job="shop", instance="a"}'
        values: 0x4 100+100x10 1100x15
      - series: 'protoguard_ledger_queue_age_seconds{job="shop", instance="a"}'
        values: 0.01x4 30+60x10 0.01x15
      - series: 'protoguard_ledger_queue_age_seconds{job="shop", instance="b"}'
        values: 0x30
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{alertname="ProtoguardLedgerBehind"}', value: 1}]
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples:
          - {labels: '{alertname="ProtoguardLedgerBehind"}', value: 1}
          - {labels: '{alertname="ProtoguardLedgerFailing"}', value: 1}
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []

  - name: a short failover of the ledger
    interval: 1m
    input_series:
      - series: 'protoguard_ledger_errors_total{job="shop"}'
        values: 0x5 50x15
      - series: 'protoguard_ledger_queue_age_seconds{job="shop"}'
        values: 0x5 20 0x14
    promql_expr_test:
      - expr: count(max_over_time(ALERTS{alertstate="firing"}[20m]))
        eval_time: 20m
        exp_samples: []
