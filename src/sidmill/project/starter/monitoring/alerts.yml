# The limits suit a shop that retrains each night, and are yours to edit.
# docs/operations.md, in sidmill's manual, says what to do about each alert.
groups:
  - name: sidmill-schedule
    rules:
      - alert: SidmillScheduleDown
        expr: up{job="sidmill-schedule"} == 0 or absent(up{job="sidmill-schedule"})
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The schedule or worker is not running, so no night will be trained."}

      - alert: SidmillNightMissed
        expr: sidmill_night_age_seconds > 30 * 3600
        labels: {severity: warning}
        annotations: {summary: "No retrain has ended for {{ $value | humanizeDuration }}."}

      - alert: SidmillNightRefused
        expr: sidmill_night_refused == 1
        labels: {severity: warning}
        annotations: {summary: "The gate refused the last night. The champion stays."}

      - alert: SidmillNightFailed
        expr: sidmill_night_failed == 1
        labels: {severity: warning}
        annotations: {summary: "The last retrain failed."}

  - name: sidmill-server
    rules:
      - alert: SidmillServerDown
        expr: up{job="sidmill-server"} == 0 or absent(up{job="sidmill-server"})
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The server does not answer Prometheus."}

      - alert: SidmillServerErrors
        expr: >-
          sum by (job) (rate(sidmill_requests_total{status=~"5.."}[10m]))
          / sum by (job) (rate(sidmill_requests_total[10m])) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "{{ $value | humanizePercentage }} of requests fail."}

      - alert: SidmillSwapRefused
        expr: sidmill_refused == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The server cannot take up the champion, and answers from an older one."}

      - alert: SidmillModelOld
        expr: sidmill_model_age_seconds > 3 * 86400 and on (instance) sidmill_items{recommender!=""}
        labels: {severity: warning}
        annotations: {summary: "The recommender was made {{ $value | humanizeDuration }} ago."}

      - alert: SidmillEventsOld
        expr: sidmill_newest_event_age_seconds > 4 * 86400
        labels: {severity: warning}
        annotations: {summary: "The recommender's newest event is {{ $value | humanizeDuration }} old."}

  # Each share is judged only from 100 keys or lists in half an hour.
  - name: sidmill-answers
    rules:
      - alert: SidmillUnknownKeys
        expr: >-
          sum by (job) (increase(sidmill_unknown_keys_total[30m]))
          / (sum by (job) (increase(sidmill_history_keys_total[30m])) >= 100) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $value | humanizePercentage }} of the keys in histories are unknown."}

      - alert: SidmillFallbacks
        expr: >-
          sum by (job, slot) (increase(sidmill_fallback_lists_total[30m]))
          / (sum by (job, slot) (increase(sidmill_lists_total[30m])) >= 100) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $value | humanizePercentage }} of the lists for {{ $labels.slot }} are popular items."}

      # "Buy again" is short for anyone who has bought few items.
      - alert: SidmillShortLists
        expr: >-
          sum by (job, slot) (increase(sidmill_short_lists_total{slot!="again"}[30m]))
          / (sum by (job, slot) (increase(sidmill_lists_total[30m])) >= 100) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $value | humanizePercentage }} of the lists for {{ $labels.slot }} are short."}
