# The thresholds are a starting point. A login limit under attack refuses most calls, and is right to.
#
# The windows suit a scrape interval of up to a minute, which is Prometheus's default: rate()
# needs two samples, also after a missed scrape. Each `for` is at least as long as its window,
# so that one short failure pages nobody. Scale both for a longer interval.
groups:
  - name: protoguard
    rules:
      - alert: ProtoguardManyRefusals
        expr: |
          sum by (job, rule) (rate(protoguard_decisions_total{result="refused", shadow="false", reason!~"STORE_UNAVAILABLE|STORE_OVERLOADED"}[5m]))
            / sum by (job, rule) (rate(protoguard_decisions_total{shadow="false"}[5m])) > 0.2
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.rule }} refuses {{ $value | humanizePercentage }} of its calls."
          runbook_url: https://github.com/protoguard/protoguard/blob/main/docs/operations.md#who-is-being-refused

      - alert: ProtoguardOverloaded
        expr: sum by (job) (rate(protoguard_store_shed_total[3m])) > 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "Calls wait too long for Redis, and are shed."
          runbook_url: https://github.com/protoguard/protoguard/blob/main/docs/operations.md#is-redis-down-or-overloaded

      - alert: ProtoguardRedisFailing
        expr: sum by (job) (rate(protoguard_store_errors_total[3m])) > 0
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: "Round trips to Redis fail."
          runbook_url: https://github.com/protoguard/protoguard/blob/main/docs/operations.md#is-redis-down-or-overloaded

      - alert: ProtoguardFallback
        expr: sum by (job, rule) (rate(protoguard_decisions_total{degraded="true"}[3m])) > 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.rule }} is decided without its store, so its limit is not exact."
          runbook_url: https://github.com/protoguard/protoguard/blob/main/docs/operations.md#is-redis-down-or-overloaded

      - alert: ProtoguardStoreUnavailable
        expr: sum by (job, rule) (rate(protoguard_decisions_total{reason="STORE_UNAVAILABLE", shadow="false"}[3m])) > 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.rule }} refuses calls because its store is unavailable."
          runbook_url: https://github.com/protoguard/protoguard/blob/main/docs/operations.md#is-redis-down-or-overloaded

      - alert: ProtoguardLedgerFailing
        expr: sum by (job) (rate(protoguard_ledger_errors_total[3m])) > 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "Commits to the ledger fail."
          runbook_url: https://github.com/protoguard/protoguard/blob/main/docs/operations.md#is-the-ledger-keeping-up

      - alert: ProtoguardLedgerBehind
        expr: max by (job) (protoguard_ledger_queue_age_seconds) > 10
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Usage has waited {{ $value | humanizeDuration }} for the ledger, and a restart would lose it."
          runbook_url: https://github.com/protoguard/protoguard/blob/main/docs/operations.md#is-the-ledger-keeping-up

      # A counter appears with its first event, which increase() cannot see.
      - alert: ProtoguardIncident
        expr: |
          sum by (job, method, rule, incident) (
            increase(protoguard_incidents_total{incident!="counts_not_stored"}[10m]) > 0
            or (protoguard_incidents_total{incident!="counts_not_stored"} unless protoguard_incidents_total{incident!="counts_not_stored"} offset 10m)
          )
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.incident }} in {{ $labels.rule }} on {{ $labels.method }}."
          runbook_url: https://github.com/protoguard/protoguard/blob/main/docs/operations.md#what-does-this-incident-mean

      - alert: ProtoguardOutcomeUnknown
        expr: |
          sum by (job, method, rule) (
            increase(protoguard_decisions_total{reason="IDEMPOTENCY_OUTCOME_UNKNOWN"}[10m]) > 0
            or (protoguard_decisions_total{reason="IDEMPOTENCY_OUTCOME_UNKNOWN"} unless protoguard_decisions_total{reason="IDEMPOTENCY_OUTCOME_UNKNOWN"} offset 10m)
          )
        labels:
          severity: warning
        annotations:
          summary: "A caller of {{ $labels.method }} retries an abandoned call."
          runbook_url: https://github.com/protoguard/protoguard/blob/main/docs/operations.md#what-happened-to-this-request

      - alert: ProtoguardLongWaits
        expr: |
          histogram_quantile(0.99,
            sum by (job, rule, le) (rate(protoguard_wait_duration_seconds_bucket{shadow="false"}[5m]))
          ) > 2.5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "One call in a hundred waits {{ $value | humanizeDuration }} or more for {{ $labels.rule }}."
          runbook_url: https://github.com/protoguard/protoguard/blob/main/docs/operations.md#what-are-calls-waiting-for

      - alert: ProtoguardShadowWouldRefuse
        expr: |
          sum by (job, rule) (rate(protoguard_decisions_total{result="refused", shadow="true"}[5m]))
            / sum by (job, rule) (rate(protoguard_decisions_total{shadow="true"}[5m])) > 0.01
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.rule }} is in shadow, and would refuse {{ $value | humanizePercentage }} of its calls."
          runbook_url: https://github.com/protoguard/protoguard/blob/main/docs/operations.md#who-is-being-refused

      - alert: ProtoguardTrialWouldRefuse
        expr: |
          sum by (job, rule) (rate(protoguard_trial_decisions_total{result="refused"}[5m]))
            / sum by (job, rule) (rate(protoguard_trial_decisions_total[5m])) > 0.01
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "The trial of {{ $labels.rule }} would refuse {{ $value | humanizePercentage }} of its calls."
          runbook_url: https://github.com/protoguard/protoguard/blob/main/docs/operations.md#what-if-the-limit-were-different
