# docs/monitoring.md has an entry for each alert. `critical` is worth waking someone for.
groups:
  - name: memetag-delivery
    rules:
      - alert: MemetagNoWorkers
        # Only a worker that holds a partition reports lag, so one that is up but idle is no cover.
        expr: absent(memetag_consumer_lag{job="memetag"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No worker is reading posts.
          runbook: docs/monitoring.md#memetagnoworkers

      - alert: MemetagWorkerStalled
        # It has to fire before /healthz fails at 180 s, since the restart resets the gauge.
        expr: memetag_stalled_seconds{job="memetag"} > 90
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has stopped making progress."
          runbook: docs/monitoring.md#memetagworkerstalled

      - alert: MemetagBacklog
        # Links wait in the retry topic on purpose.
        expr: max by (topic) (memetag_oldest_unjudged_seconds{job="memetag", topic!~".*retries"}) > 900
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Posts in {{ $labels.topic }} wait {{ $value | humanizeDuration }} for a verdict."
          runbook: docs/monitoring.md#memetagbacklog

      - alert: MemetagPostsLost
        # A worker finds the loss as it starts, often before its first scrape: hence the second half.
        expr: |
          sum by (topic) (
            increase(memetag_lost_records_total{job="memetag"}[1h]) > 0
            or (memetag_lost_records_total{job="memetag"} > 0
                unless memetag_lost_records_total{job="memetag"} offset 1h)
          )
        labels: {severity: critical}
        annotations:
          summary: "Retention deleted posts from {{ $labels.topic }} before they were judged."
          runbook: docs/monitoring.md#memetagpostslost

      - alert: MemetagWorkerDown
        expr: up{job="memetag"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          runbook: docs/monitoring.md#memetagworkerdown

      - alert: MemetagWorkerRestarting
        expr: changes(process_start_time_seconds{job="memetag"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting."
          runbook: docs/monitoring.md#memetagworkerrestarting

      - alert: MemetagDeadLetters
        expr: |
          sum(increase(memetag_verdicts_total{job="memetag", decision="error"}[10m]))
            / sum(increase(memetag_verdicts_total{job="memetag"}[10m])) > 0.05
          and sum(increase(memetag_verdicts_total{job="memetag", decision="error"}[10m])) >= 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of posts get an error verdict."
          runbook: docs/monitoring.md#memetagdeadletters

      - alert: MemetagCacheDown
        expr: sum(rate(memetag_cache_errors_total{job="memetag", cause="unavailable"}[2m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Redis does not answer, so every repost is read again.
          runbook: docs/monitoring.md#memetagcachedown

  - name: memetag-decisions
    rules:
      - alert: MemetagBlockRateGuard
        # The counter catches a burst that comes and goes between two scrapes.
        expr: |
          max(memetag_block_guard_active{job="memetag"}) == 1
          or sum(increase(memetag_blocks_held_total{job="memetag"}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: The model wants to block too many posts, so they go to review.
          runbook: docs/monitoring.md#memetagblockrateguard

      - alert: MemetagBankBehind
        expr: memetag_bank_lag{job="memetag"} > 0 or memetag_bank_ready{job="memetag"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lacks moderators' latest decisions."
          runbook: docs/monitoring.md#memetagbankbehind

      - alert: MemetagBankMissing
        expr: max(memetag_bank_missing{job="memetag"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The bank topic is gone, so no new decision can be stored.
          runbook: docs/monitoring.md#memetagbankmissing

      - alert: MemetagFeedbackBehind
        expr: sum(memetag_feedback_lag{job="memetag"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Moderators' decisions are waiting to be applied.
          runbook: docs/monitoring.md#memetagfeedbackbehind

      - alert: MemetagFeedbackRefused
        expr: sum(increase(memetag_feedback_total{job="memetag", result="refused"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A moderator's decision was refused, and is not in effect.
          runbook: docs/monitoring.md#memetagfeedbackrefused

      - alert: MemetagRevisionsHeld
        # The look back bridges the time in which another worker takes the revisions over.
        expr: max(max_over_time(memetag_revisions_held{job="memetag"}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "A decision would change {{ $value }} earlier posts, and waits for an operator."
          runbook: docs/monitoring.md#memetagrevisionsheld

      - alert: MemetagRevisionsBehind
        expr: memetag_revisions_delay_seconds{job="memetag"} > 600
        labels: {severity: warning}
        annotations:
          summary: "Decisions are not reaching earlier posts: {{ $labels.instance }} is behind."
          runbook: docs/monitoring.md#memetagrevisionsbehind

      - alert: MemetagTemporaryDiskFull
        expr: memetag_window_disk_failed{job="memetag"} == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write to its temporary disk, so revisions wait."
          runbook: docs/monitoring.md#memetagtemporarydiskfull

  - name: memetag-models
    rules:
      - alert: MemetagModelsRestarting
        expr: increase(memetag_model_restarts_total{job="memetag"}[15m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The models on {{ $labels.instance }} keep crashing or hanging."
          runbook: docs/monitoring.md#memetagmodelsrestarting

      - alert: MemetagBundleRefused
        expr: max by (pointer) (memetag_bundle_refused{job="memetag"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Workers refuse the registry's {{ $labels.pointer }} bundle."
          runbook: docs/monitoring.md#memetagbundlerefused

      - alert: MemetagMixedBundles
        expr: count(count by (model) (memetag_model_info{job="memetag"} == 1)) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Workers judge with different bundles.
          runbook: docs/monitoring.md#memetagmixedbundles

      - alert: MemetagScoreDrift
        # Over all bundles, so that a promotion that moves the scores is caught too.
        expr: |
          abs(
            sum by (score) (rate(memetag_score_sum{job="memetag"}[1h]))
              / sum by (score) (rate(memetag_score_count{job="memetag"}[1h]))
            - sum by (score) (rate(memetag_score_sum{job="memetag"}[1d] offset 1h))
              / sum by (score) (rate(memetag_score_count{job="memetag"}[1d] offset 1h))
          ) > 0.1
          and sum by (score) (increase(memetag_score_count{job="memetag"}[1h])) >= 500
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The mean of {{ $labels.score }} has moved from the past day's."
          runbook: docs/monitoring.md#memetagscoredrift

      - alert: MemetagGateMisses
        expr: |
          sum(increase(memetag_gate_samples_total{job="memetag", result="miss"}[6h]))
            / sum(increase(memetag_gate_samples_total{job="memetag"}[6h])) > 0.25
          and sum(increase(memetag_gate_samples_total{job="memetag"}[6h])) >= 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of sampled non-memes score as harmful."
          runbook: docs/monitoring.md#memetaggatemisses

      - alert: MemetagSecondOpinionFailing
        expr: |
          sum(increase(memetag_second_opinions_total{job="memetag", status!="answered"}[15m]))
            / sum(increase(memetag_second_opinions_total{job="memetag"}[15m])) > 0.25
          and sum(increase(memetag_second_opinions_total{job="memetag", status!="answered"}[15m])) >= 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of doubtful memes get no second opinion."
          runbook: docs/monitoring.md#memetagsecondopinionfailing

      - alert: MemetagShadowDisagrees
        expr: |
          sum(increase(memetag_shadow_posts_total{job="memetag", result=~"stricter|laxer"}[1h]))
            / sum(increase(memetag_shadow_posts_total{job="memetag", result!="skipped"}[1h])) > 0.1
          and sum(increase(memetag_shadow_posts_total{job="memetag", result!="skipped"}[1h])) >= 200
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The shadow bundle would decide {{ $value | humanizePercentage }} of posts otherwise."
          runbook: docs/monitoring.md#memetagshadowdisagrees

      - alert: MemetagGpuMemory
        expr: |
          memetag_gpu_memory_used_bytes{job="memetag"}
            / (memetag_gpu_memory_total_bytes{job="memetag"} > 0) > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The card of {{ $labels.instance }} is nearly full."
          runbook: docs/monitoring.md#memetaggpumemory
