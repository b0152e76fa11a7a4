# Example Prometheus rules. They expect the scrape job to be named "coterie".
groups:
  - name: coterie
    rules:
      - alert: CoterieDown
        expr: up{job="coterie"} == 0
        for: 2m
        labels: {severity: page}
        annotations: {summary: "The API does not respond to scrapes."}
      - alert: CoterieDatabaseAway
        expr: coterie_database_up == 0
        for: 2m
        labels: {severity: page}
        annotations: {summary: "The database is down. Writes fail, and lookups use the last state."}
      - alert: CoterieErrors
        expr: |
          sum(rate(coterie_request_seconds_count{status=~"5.."}[5m]))
            / sum(rate(coterie_request_seconds_count[5m])) > 0.01
        for: 5m
        labels: {severity: page}
        annotations: {summary: "Over 1% of requests fail or are shed under overload."}
      - alert: CoterieDegraded
        expr: rate(coterie_degraded_seconds_total[2m]) > 0
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "An API process serves stale state: {{ $labels.problem }}."}
      - alert: CoterieSlowLookups
        expr: |
          histogram_quantile(0.99, sum by (le) (
            rate(coterie_request_seconds_bucket{route=~".*/(similar|community)"}[5m]))) > 0.1
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "The 99th percentile of lookup latency is over 100 ms."}
      - alert: CoterieEventsRejected
        expr: |
          sum(rate(coterie_events_total{outcome="rejected"}[30m]))
            / sum(rate(coterie_events_total[30m])) > 0.05
        for: 30m
        labels: {severity: ticket}
        annotations: {summary: "Over 5% of events are rejected. /v1/data shows why."}
      - alert: CoterieFeedStopped
        expr: |
          sum(increase(coterie_events_total{outcome="accepted"}[6h])) == 0
            and sum(increase(coterie_events_total{outcome="accepted"}[6h] offset 1d)) > 0
        labels: {severity: ticket}
        annotations: {summary: "No events arrived in 6 hours, unlike in the same period yesterday."}
      - alert: CoterieNoWorker
        expr: coterie_job_wait_seconds > 300
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "No worker has claimed a runnable job for over 5 minutes."}
      - alert: CoterieScheduleStopped
        expr: |
          time() - max(coterie_job_last_end_timestamp_seconds{kind="cleanup"}) > 3 * 3600
            and on () max(coterie_jobs{kind="rebuild", status="running"}) == 0
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "The hourly cleanup has not run. Check beat and Redis."}
      - alert: CoterieJobFailed
        expr: |
          max by (kind) (coterie_job_last_end_timestamp_seconds{status=~"failed|rejected"})
            >= max by (kind) (coterie_job_last_end_timestamp_seconds{status!="cancelled"})
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "The last {{ $labels.kind }} job did not succeed. See `coterie jobs --all`."
      - alert: CoterieReleaseOld
        expr: coterie_release_age_seconds > 3 * 86400 and coterie_release_pinned == 0
        labels: {severity: ticket}
        annotations: {summary: "The active release is over three days old."}
      - alert: CoterieDrifting
        expr: coterie_drifting == 1
        for: 12h
        labels: {severity: ticket}
        annotations: {summary: "Drift has lasted 12 hours, and no new release has cleared it."}
      - alert: CoterieModelWeak
        expr: |
          coterie_foresight{model="model"} < ignoring (model) 0.8 * coterie_foresight{model="svd"}
        labels: {severity: ticket}
        annotations: {summary: "The model's foresight is below 80% of the SVD baseline's."}
      - alert: CoterieIndexRecallLow
        expr: coterie_index_recall < 0.95
        labels: {severity: ticket}
        annotations: {summary: "The index misses over 5% of true neighbours."}
      - alert: CoterieErasuresPending
        expr: coterie_pending_erasures > 0
        for: 12h
        labels: {severity: ticket}
        annotations: {summary: "Erased users are still in release files."}
      - alert: CoterieDiskLow
        expr: coterie_disk_free_bytes < 2e9
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "Under 2 GB are free in the home directory."}
