# Prometheus alert rules. Name this file under `rule_files`, and scrape the daemons as the job "materializer".
groups:
  - name: materializer
    rules:
      - alert: MaterializerDown
        expr: absent(up{job="materializer"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No daemon answers, so no view is being kept current.

      - alert: MaterializerViewFailing
        expr: max by (view) (materializer_view_state{state=~"errored|cycle"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The view {{ $labels.view }} is failing. `materializer status` gives the cause."

      - alert: MaterializerViewSkipping
        expr: max by (view) (materializer_view_skipped) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The view {{ $labels.view }} leaves out {{ $value }} that fail. `materializer failures` lists them."

      # Late documents whose rows can no longer be thawed stay in the count, so this looks at its growth.
      - alert: MaterializerLateDocuments
        expr: delta((max by (view) (materializer_view_late))[1h:1m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Documents came for frozen rows of {{ $labels.view }}. `materializer failures` tells how to take them in."

      - alert: MaterializerPartitionsStopped
        expr: max by (view) (materializer_view_stopped_partitions) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions of {{ $labels.view }} are stopped. `materializer failures` gives the causes."

      - alert: MaterializerViewBehind
        expr: >
          max by (view) (materializer_view_lag_seconds) > 60
          and on (view) materializer_view_state{state="ok"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The view {{ $labels.view }} is {{ $value | humanizeDuration }} behind."

      - alert: MaterializerViewStillBuilding
        expr: max by (view) (materializer_view_state{state="building"}) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The view {{ $labels.view }} has been building for an hour."

      - alert: MaterializerViewKeepsRebuilding
        expr: sum by (view, reason) (increase(materializer_fallbacks_total[30m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "The incremental view {{ $labels.view }} keeps being rebuilt: {{ $labels.reason }}."

      - alert: MaterializerWriteConflicts
        expr: sum by (view) (rate(materializer_conflicts_total[10m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Something else writes to the target of the view {{ $labels.view }}."

      - alert: MaterializerConsumerLags
        expr: max by (view, partition, consumer) (materializer_consumer_lag_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The consumer {{ $labels.consumer }} of {{ $labels.view }} is stopped or stuck. See its log."

      - alert: MaterializerStreamUnstable
        expr: increase(materializer_stream_reconnects_total[10m]) > 10
        labels: {severity: warning}
        annotations:
          summary: "The change stream of {{ $labels.instance }} keeps breaking. Check the replica set and the network."
