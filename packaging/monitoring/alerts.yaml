# Alert rules for Prometheus. List this file under `rule_files`.
groups:
  - name: thawbox
    rules:
      - alert: ThawboxSandboxesCrash
        expr: increase(thawbox_stops_total{outcome="crashed"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Sandboxes on {{ $labels.instance }} have crashed
          description: Run `thawbox audit --since 10m` there to see why each one ended.
      - alert: ThawboxRequestsFail
        expr: >-
          sum by (instance) (rate(thawbox_requests_total{plane="api", code=~"5..", code!="501"}[5m]))
          > 0.05 * sum by (instance) (rate(thawbox_requests_total{plane="api"}[5m]))
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: More than 5% of the API requests to {{ $labels.instance }} fail
          description: The `failure` lines of its log have the causes.
      - alert: ThawboxStartsAreSlow
        expr: >-
          histogram_quantile(0.95, sum by (instance, le) (rate(thawbox_start_seconds_bucket{source=~"pool|restore"}[10m])))
          > 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: One in twenty starts on {{ $labels.instance }} takes more than a second
          description: Run `thawbox doctor` there, and check the host's load.
      - alert: ThawboxNearlyFull
        expr: thawbox_sandboxes{state="running"} > ignoring (state) 0.9 * thawbox_capacity
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} runs more than 90% of the sandboxes that it may"
          description: Raise `max_sandboxes`, or add a server.
      - alert: ThawboxMemoryNearlyReserved
        expr: thawbox_reserved_memory_bytes > 0.9 * thawbox_max_memory_bytes
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The sandboxes on {{ $labels.instance }} have more than 90% of its `max_memory`
          description: Raise that, or add a server.
      - alert: ThawboxDiskNearlyFull
        expr: thawbox_filesystem_available_bytes < 0.1 * thawbox_filesystem_size_bytes
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The {{ $labels.folder }} folder on {{ $labels.instance }} has less than 10% of its room left
          description: "`thawbox df` shows what takes it, and `thawbox prune` frees some."
      - alert: ThawboxGuestsWaitForRoom
        expr: increase(thawbox_alerts_total{alert="host_disk"}[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: Guests on {{ $labels.instance }} stand still, because its disk is full
          description: They carry on once there is room.
      - alert: ThawboxPoolIsEmpty
        expr: max_over_time(thawbox_pool_guests[10m]) == 0 and thawbox_pool_size > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The pool of {{ $labels.template }} on {{ $labels.instance }} stays empty
          description: Look for `pool_waiting` and `pool_short` in its log.
      - alert: ThawboxBuildsFail
        expr: increase(thawbox_build_seconds_count{outcome="error"}[1h]) > 10
        labels: { severity: info }
        annotations:
          summary: Many builds on {{ $labels.instance }} have failed
          description: The `built` lines of its log name their tenants and templates.
      - alert: ThawboxS3IsDown
        expr: thawbox_s3_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot use S3"
          description: The `store_unusable` line of its log has the cause.
      - alert: ThawboxWritesDoNotReachS3
        expr: increase(thawbox_alerts_total{alert="unsent"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Sandboxes on {{ $labels.instance }} hold files that have not reached S3
          description: They are kept until the files are uploaded. The `notice` lines of its log name them.
      - alert: ThawboxManyDenials
        expr: rate(thawbox_denials_total[5m]) > 10
        for: 15m
        labels: { severity: info }
        annotations:
          summary: Sandboxes on {{ $labels.instance }} keep meeting their network rules
          description: The `notice` lines of its log name them, and `thawbox audit --blocked ID` shows what each tried.
