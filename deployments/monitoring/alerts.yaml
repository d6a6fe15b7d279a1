# Prometheus's alerting rules for one Airlock fleet. Add this file to rule_files.
groups:
  - name: airlock
    rules:
      - alert: AirlockSchedulerSilent
        expr: absent(airlock_fleet_capacity)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No scheduler gives metrics, so the other alerts cannot fire.
      - alert: AirlockNoWorkers
        expr: max(airlock_fleet_capacity{resource="workers"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker takes sandboxes. See `airlock worker ls`.
      - alert: AirlockSandboxesLost
        expr: max(airlock_sandboxes{state="lost"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} sandboxes are on workers that are lost. See `airlock worker ls`."
      - alert: AirlockFleetNearlyFull
        expr: max by (resource) (airlock_fleet_used{resource!="workers"}) / max by (resource) (airlock_fleet_capacity) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 90% of the fleet's {{ $labels.resource }} is taken. Add a worker."
      - alert: AirlockCallsFailing
        # Only the reasons that a caller cannot cause by a mistake.
        expr: |
          sum(rate(airlock_phase_duration_seconds_count{phase=~"gateway[.].*", outcome=~"INTERNAL|UNAVAILABLE|INTERRUPTED|START_FAILED"}[5m]))
            / sum(rate(airlock_phase_duration_seconds_count{phase=~"gateway[.].*"}[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of calls fail. The services' logs say why.
      - alert: AirlockStoreFailing
        # A series begins with its first failure, which no rate shows.
        expr: |
          sum(rate(airlock_phase_duration_seconds_count{outcome=~"STORE_FAILED|SNAPSHOT_DAMAGED"}[10m])) > 0
            or count(airlock_phase_duration_seconds_count{outcome=~"STORE_FAILED|SNAPSHOT_DAMAGED"}
              unless airlock_phase_duration_seconds_count offset 10m) > 0
        labels: {severity: critical}
        annotations:
          summary: Snapshots cannot be stored or read. Check the object store.
      - alert: AirlockLogEntriesDropped
        expr: sum by (log) (increase(airlock_log_dropped_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The database refused entries of the {{ $labels.log }} log, and they are lost."
      - alert: AirlockBudgetExhausted
        expr: sum by (budget) (rate(airlock_budget_refusals_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The budget {{ $labels.budget }} keeps refusing work. See limits.md."
