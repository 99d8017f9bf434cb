# Alert rules for Prometheus. They take each scrape job for one installation, and MatchyardDown expects the job "matchyard".
groups:
  - name: matchyard
    rules:
      - alert: MatchyardDown
        expr: up{job="matchyard"} == 0 or absent(up{job="matchyard"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape a Matchyard server.
      - alert: MatchyardUnhealthy
        expr: matchyard_healthy == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A server cannot reach the scheduler or its database. Its /healthz says why.
      - alert: MatchyardNoBots
        expr: max by (job) (matchyard_queued_jobs) > 0 and max by (job) (matchyard_slots) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Jobs are waiting, and no bot is alive.
      - alert: MatchyardWantedBotsMissing
        expr: >-
          sum by (job) (max by (job, entry) (matchyard_wanted_bots))
          > sum by (job) (max by (job, state) (matchyard_bots{state=~"idle|busy"}))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The on-demand entries want more bots than the whole fleet has in service. Look at what starts them.
      - alert: MatchyardOnDemandFailing
        expr: max by (job, entry) (matchyard_on_demand_failing) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The server cannot start or stop a bot. `matchyard fleet on-demand` says why.
      - alert: MatchyardQueueSlow
        expr: max by (job) (matchyard_queue_age_seconds) > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A job has waited over 30 minutes for a bot. `matchyard job why` says why.
      - alert: MatchyardUnmatchedJobs
        expr: max by (job) (matchyard_unmatched_jobs) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Jobs are waiting that no known bot could run.
      - alert: MatchyardBotsQuarantined
        expr: max by (job) (matchyard_bots{state="quarantined"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Bots are quarantined. `matchyard fleet list` says why.
      - alert: MatchyardDevicesMissing
        expr: max by (job) (matchyard_devices{state="missing"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Devices are missing. `matchyard fleet devices` lists them.
      - alert: MatchyardManyRetries
        expr: sum by (job) (rate(matchyard_retries_total[10m])) / sum by (job) (rate(matchyard_leases_total[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of all attempts are repeats.
      - alert: MatchyardStorageFullOfInputs
        expr: matchyard_storage_pinned_bytes / matchyard_storage_limit_bytes > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The inputs of unfinished jobs fill over 80% of --max-storage, and cannot be evicted.
      - alert: MatchyardCallsWaitForMemory
        expr: matchyard_in_flight_waiting_calls > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Calls keep waiting for room in a server's budget for bytes in flight.
      - alert: MatchyardReloadFailed
        expr: matchyard_reload_failed == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A server has refused its new configuration or certificates, and would not start with them. See its log.
