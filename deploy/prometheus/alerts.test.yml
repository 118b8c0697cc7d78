# promtool test rules deploy/prometheus/alerts.test.yml
# `0x9` is ten zeros, and `0+5x9` is ten values that rise by 5.
rule_files: [alerts.yml]
tests:
  - name: nothing fires in three busy hours with a restart, a promotion and some blips
    interval: 1m
    input_series:
      - series: up{job="memetag", instance="a"}
        values: 1x59 0x1 1x120
      - series: process_start_time_seconds{job="memetag", instance="a"}
        values: 1x59 2x120
      - series: memetag_consumer_lag{job="memetag", instance="a", topic="memetag.posts", partition="0"}
        values: 40x180
      - series: memetag_stalled_seconds{job="memetag", instance="a"}
        values: 1x30 65 1x150
      - series: memetag_oldest_unjudged_seconds{job="memetag", instance="a", topic="memetag.posts"}
        values: 20x180
      - series: memetag_oldest_unjudged_seconds{job="memetag", instance="a", topic="memetag.retries"}
        values: 7200x180
      - series: memetag_lost_records_total{job="memetag", instance="a", topic="memetag.posts"}
        values: 0x180
      - series: memetag_verdicts_total{job="memetag", instance="a", decision="allow"}
        values: 0+600x59 0+600x120
      - series: memetag_verdicts_total{job="memetag", instance="a", decision="error"}
        values: 0+6x59 0+6x120
      - series: memetag_cache_errors_total{job="memetag", instance="a", cause="unavailable"}
        values: 0x90 3x90
      - series: memetag_block_guard_active{job="memetag", instance="a"}
        values: 0x180
      - series: memetag_blocks_held_total{job="memetag", instance="a"}
        values: 0x180
      - series: memetag_bank_lag{job="memetag", instance="a"}
        values: 0x59 9000 0x120
      - series: memetag_bank_ready{job="memetag", instance="a"}
        values: 1x59 0 1x120
      - series: memetag_feedback_total{job="memetag", instance="a", result="applied"}
        values: 0+2x180
      - series: memetag_feedback_total{job="memetag", instance="a", result="refused"}
        values: 0x180
      - series: memetag_model_restarts_total{job="memetag", instance="a"}
        values: 0x99 1x80
      - series: memetag_bundle_refused{job="memetag", instance="a", pointer="current"}
        values: 0x180
      - series: memetag_model_info{job="memetag", instance="a", model="old"}
        values: 1x121 stale
      - series: memetag_model_info{job="memetag", instance="a", model="new"}
        values: _x120 1x60
      - series: memetag_score_count{job="memetag", instance="a", score="harmful", model="old"}
        values: 0+600x180
      - series: memetag_score_sum{job="memetag", instance="a", score="harmful", model="old"}
        values: 0+120x180
      - series: memetag_gate_samples_total{job="memetag", instance="a", result="harmless"}
        values: 0+9x180
      - series: memetag_gate_samples_total{job="memetag", instance="a", result="miss"}
        values: 0+1x180
      - series: memetag_shadow_posts_total{job="memetag", instance="a", result="agree"}
        values: 0+95x180
      - series: memetag_shadow_posts_total{job="memetag", instance="a", result="laxer"}
        values: 0+5x180
      - series: memetag_shadow_posts_total{job="memetag", instance="a", result="skipped"}
        values: 0+500x180
      - series: memetag_gpu_memory_used_bytes{job="memetag", instance="a"}
        values: 0x180
      - series: memetag_gpu_memory_total_bytes{job="memetag", instance="a"}
        values: 0x180
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[3h])
        eval_time: 3h
        exp_samples: []

  - name: nothing fires on the shares of a trickle
    interval: 1m
    input_series:
      - series: memetag_consumer_lag{job="memetag", instance="a", topic="memetag.posts", partition="0"}
        values: 0x180
      - series: memetag_verdicts_total{job="memetag", instance="a", decision="error"}
        values: 0+0.2x180
      - series: memetag_gate_samples_total{job="memetag", instance="a", result="miss"}
        values: 0+0.2x180
      - series: memetag_shadow_posts_total{job="memetag", instance="a", result="laxer"}
        values: 0+0.2x180
      - series: memetag_score_count{job="memetag", instance="a", score="harmful", model="old"}
        values: 0+1x180
      - series: memetag_score_sum{job="memetag", instance="a", score="harmful", model="old"}
        values: 0x99 0+1x80
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[3h])
        eval_time: 3h
        exp_samples: []

  - name: the last worker lets go of its partitions
    interval: 1m
    input_series:
      - series: memetag_consumer_lag{job="memetag", instance="a", topic="memetag.posts", partition="0"}
        values: 0x9 stale
    alert_rule_test:
      - {alertname: MemetagNoWorkers, eval_time: 14m}
      - alertname: MemetagNoWorkers
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, job: memetag}
            exp_annotations:
              summary: No worker is reading posts.
              runbook: docs/monitoring.md#memetagnoworkers

  - name: a worker stops committing
    interval: 1m
    input_series:
      - series: memetag_stalled_seconds{job="memetag", instance="a"}
        values: 1x4 60+60x2
    alert_rule_test:
      - {alertname: MemetagWorkerStalled, eval_time: 5m}
      - alertname: MemetagWorkerStalled
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: memetag, instance: a}
            exp_annotations:
              summary: a has stopped making progress.
              runbook: docs/monitoring.md#memetagworkerstalled

  - name: posts wait twenty minutes
    interval: 1m
    input_series:
      - series: memetag_oldest_unjudged_seconds{job="memetag", instance="a", topic="memetag.posts"}
        values: 5x9 1200x9
    alert_rule_test:
      - {alertname: MemetagBacklog, eval_time: 14m}
      - alertname: MemetagBacklog
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, topic: memetag.posts}
            exp_annotations:
              summary: Posts in memetag.posts wait 20m 0s for a verdict.
              runbook: docs/monitoring.md#memetagbacklog

  - name: retention overtakes a running worker
    interval: 1m
    input_series:
      - series: memetag_lost_records_total{job="memetag", instance="a", topic="memetag.posts"}
        values: 0x69 40x90
    alert_rule_test:
      - {alertname: MemetagPostsLost, eval_time: 69m}
      - alertname: MemetagPostsLost
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: critical, topic: memetag.posts}
            exp_annotations:
              summary: Retention deleted posts from memetag.posts before they were judged.
              runbook: docs/monitoring.md#memetagpostslost
      - {alertname: MemetagPostsLost, eval_time: 135m}

  - name: a worker finds a loss before its first scrape
    interval: 1m
    input_series:
      - series: memetag_lost_records_total{job="memetag", instance="a", topic="memetag.posts"}
        values: 40x90
    alert_rule_test:
      - alertname: MemetagPostsLost
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, topic: memetag.posts}
            exp_annotations:
              summary: Retention deleted posts from memetag.posts before they were judged.
              runbook: docs/monitoring.md#memetagpostslost
      - {alertname: MemetagPostsLost, eval_time: 65m}

  - name: a worker stops answering
    interval: 1m
    input_series:
      - series: up{job="memetag", instance="a"}
        values: 1x9 0x9
    alert_rule_test:
      - {alertname: MemetagWorkerDown, eval_time: 14m}
      - alertname: MemetagWorkerDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: memetag, instance: a}
            exp_annotations:
              summary: a cannot be scraped.
              runbook: docs/monitoring.md#memetagworkerdown

  - name: a worker is in a crash loop
    interval: 1m
    input_series:
      - series: process_start_time_seconds{job="memetag", instance="a"}
        values: 1x4 2x4 3x4 4x4
    alert_rule_test:
      - {alertname: MemetagWorkerRestarting, eval_time: 14m}
      - alertname: MemetagWorkerRestarting
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: memetag, instance: a}
            exp_annotations:
              summary: a keeps restarting.
              runbook: docs/monitoring.md#memetagworkerrestarting

  - name: a fifth of posts are bad
    interval: 1m
    input_series:
      - series: memetag_verdicts_total{job="memetag", instance="a", decision="allow"}
        values: 0+80x30
      - series: memetag_verdicts_total{job="memetag", instance="a", decision="error"}
        values: 0x9 20+20x20
    alert_rule_test:
      - {alertname: MemetagDeadLetters, eval_time: 12m}
      - alertname: MemetagDeadLetters
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: 20% of posts get an error verdict.
              runbook: docs/monitoring.md#memetagdeadletters

  - name: Redis stays down
    interval: 1m
    input_series:
      - series: memetag_cache_errors_total{job="memetag", instance="a", cause="unavailable"}
        values: 0x4 12+12x20
    alert_rule_test:
      - {alertname: MemetagCacheDown, eval_time: 12m}
      - alertname: MemetagCacheDown
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Redis does not answer, so every repost is read again.
              runbook: docs/monitoring.md#memetagcachedown

  - name: the guard holds blocks
    interval: 1m
    input_series:
      - series: memetag_block_guard_active{job="memetag", instance="a"}
        values: 0x9 1x4 0x9
    alert_rule_test:
      - {alertname: MemetagBlockRateGuard, eval_time: 9m}
      - alertname: MemetagBlockRateGuard
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The model wants to block too many posts, so they go to review.
              runbook: docs/monitoring.md#memetagblockrateguard
      - {alertname: MemetagBlockRateGuard, eval_time: 16m}

  - name: the guard holds blocks between two scrapes
    interval: 1m
    input_series:
      - series: memetag_block_guard_active{job="memetag", instance="a"}
        values: 0x30
      - series: memetag_blocks_held_total{job="memetag", instance="a"}
        values: 0x9 7x20
    alert_rule_test:
      - {alertname: MemetagBlockRateGuard, eval_time: 9m}
      - alertname: MemetagBlockRateGuard
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The model wants to block too many posts, so they go to review.
              runbook: docs/monitoring.md#memetagblockrateguard
      - {alertname: MemetagBlockRateGuard, eval_time: 21m}

  - name: a worker stops reading the bank
    interval: 1m
    input_series:
      - series: memetag_bank_ready{job="memetag", instance="a"}
        values: 1x20
      - series: memetag_bank_lag{job="memetag", instance="a"}
        values: 0x4 3x15
    alert_rule_test:
      - {alertname: MemetagBankBehind, eval_time: 14m}
      - alertname: MemetagBankBehind
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: memetag, instance: a}
            exp_annotations:
              summary: a lacks moderators' latest decisions.
              runbook: docs/monitoring.md#memetagbankbehind

  - name: a worker never catches up with the bank
    interval: 1m
    input_series:
      - series: memetag_bank_ready{job="memetag", instance="a"}
        values: 0x20
    alert_rule_test:
      - {alertname: MemetagBankBehind, eval_time: 9m}
      - alertname: MemetagBankBehind
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job: memetag, instance: a}
            exp_annotations:
              summary: a lacks moderators' latest decisions.
              runbook: docs/monitoring.md#memetagbankbehind

  - name: the bank topic is deleted under a worker
    interval: 1m
    input_series:
      - series: memetag_bank_missing{job="memetag", instance="a"}
        values: 0x4 1x10
    alert_rule_test:
      - {alertname: MemetagBankMissing, eval_time: 6m}
      - alertname: MemetagBankMissing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The bank topic is gone, so no new decision can be stored.
              runbook: docs/monitoring.md#memetagbankmissing

  - name: feedback piles up
    interval: 1m
    input_series:
      - series: memetag_feedback_lag{job="memetag", instance="a"}
        values: 0x4 40x10
    alert_rule_test:
      - {alertname: MemetagFeedbackBehind, eval_time: 9m}
      - alertname: MemetagFeedbackBehind
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Moderators' decisions are waiting to be applied.
              runbook: docs/monitoring.md#memetagfeedbackbehind

  - name: one decision is malformed
    interval: 1m
    input_series:
      - series: memetag_feedback_total{job="memetag", instance="a", result="refused"}
        values: 0x9 1x40
    alert_rule_test:
      - {alertname: MemetagFeedbackRefused, eval_time: 9m}
      - alertname: MemetagFeedbackRefused
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A moderator's decision was refused, and is not in effect.
              runbook: docs/monitoring.md#memetagfeedbackrefused
      - {alertname: MemetagFeedbackRefused, eval_time: 45m}

  - name: a decision is held, passes to another worker, and is released
    interval: 1m
    input_series:
      - series: memetag_revisions_held{job="memetag", instance="a"}
        values: 0x9 25000x9 0x30
      - series: memetag_revisions_held{job="memetag", instance="b"}
        values: 0x21 25000x7 0x20
    alert_rule_test:
      - {alertname: MemetagRevisionsHeld, eval_time: 9m}
      - alertname: MemetagRevisionsHeld
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A decision would change 25000 earlier posts, and waits for an operator.
              runbook: docs/monitoring.md#memetagrevisionsheld
      - {alertname: MemetagRevisionsHeld, eval_time: 36m}

  - name: the disk under the index fills, revisions wait, and space is freed
    interval: 1m
    input_series:
      - series: memetag_window_disk_failed{job="memetag", instance="a"}
        values: 0x4 1x14 0x5
      - series: memetag_revisions_delay_seconds{job="memetag", instance="a"}
        values: 0x4 30+60x14 0x5
    alert_rule_test:
      - {alertname: MemetagTemporaryDiskFull, eval_time: 5m}
      - alertname: MemetagTemporaryDiskFull
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: memetag, instance: a}
            exp_annotations:
              summary: a cannot write to its temporary disk, so revisions wait.
              runbook: docs/monitoring.md#memetagtemporarydiskfull
      - {alertname: MemetagRevisionsBehind, eval_time: 14m}
      - alertname: MemetagRevisionsBehind
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: memetag, instance: a}
            exp_annotations:
              summary: "Decisions are not reaching earlier posts: a is behind."
              runbook: docs/monitoring.md#memetagrevisionsbehind
      - {alertname: MemetagTemporaryDiskFull, eval_time: 21m}
      - {alertname: MemetagRevisionsBehind, eval_time: 21m}

  - name: the models crash again and again
    interval: 1m
    input_series:
      - series: memetag_model_restarts_total{job="memetag", instance="a"}
        values: 0x19 1+1x9
    alert_rule_test:
      - {alertname: MemetagModelsRestarting, eval_time: 20m}
      - alertname: MemetagModelsRestarting
        eval_time: 24m
        exp_alerts:
          - exp_labels: {severity: warning, job: memetag, instance: a}
            exp_annotations:
              summary: The models on a keep crashing or hanging.
              runbook: docs/monitoring.md#memetagmodelsrestarting

  - name: a corrupt bundle is promoted
    interval: 1m
    input_series:
      - series: memetag_bundle_refused{job="memetag", instance="a", pointer="current"}
        values: 0x9 1x9
    alert_rule_test:
      - {alertname: MemetagBundleRefused, eval_time: 11m}
      - alertname: MemetagBundleRefused
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning, pointer: current}
            exp_annotations:
              summary: Workers refuse the registry's current bundle.
              runbook: docs/monitoring.md#memetagbundlerefused

  - name: one worker misses a promotion
    interval: 1m
    input_series:
      - series: memetag_model_info{job="memetag", instance="a", model="old"}
        values: 1x30
      - series: memetag_model_info{job="memetag", instance="b", model="new"}
        values: _x5 1x25
    alert_rule_test:
      - {alertname: MemetagMixedBundles, eval_time: 19m}
      - alertname: MemetagMixedBundles
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Workers judge with different bundles.
              runbook: docs/monitoring.md#memetagmixedbundles

  - name: a new bundle scores higher
    interval: 1m
    input_series:
      - series: memetag_score_count{job="memetag", instance="a", score="harmful", model="old"}
        values: 0+100x180 stale
      - series: memetag_score_sum{job="memetag", instance="a", score="harmful", model="old"}
        values: 0+20x180 stale
      - series: memetag_score_count{job="memetag", instance="a", score="harmful", model="new"}
        values: _x180 0+100x90
      - series: memetag_score_sum{job="memetag", instance="a", score="harmful", model="new"}
        values: _x180 0+50x90
    alert_rule_test:
      - {alertname: MemetagScoreDrift, eval_time: 3h}
      - alertname: MemetagScoreDrift
        eval_time: 4h
        exp_alerts:
          - exp_labels: {severity: warning, score: harmful}
            exp_annotations:
              summary: The mean of harmful has moved from the past day's.
              runbook: docs/monitoring.md#memetagscoredrift

  - name: the gate drops harmful memes
    interval: 1m
    input_series:
      - series: memetag_gate_samples_total{job="memetag", instance="a", result="harmless"}
        values: 0+3x60
      - series: memetag_gate_samples_total{job="memetag", instance="a", result="miss"}
        values: 0+2x60
    alert_rule_test:
      - {alertname: MemetagGateMisses, eval_time: 30m}
      - alertname: MemetagGateMisses
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: 40% of sampled non-memes score as harmful.
              runbook: docs/monitoring.md#memetaggatemisses

  - name: the second opinion's endpoint stops answering
    interval: 1m
    input_series:
      - series: memetag_second_opinions_total{job="memetag", instance="a", status="answered"}
        values: 0+9x30 270x30
      - series: memetag_second_opinions_total{job="memetag", instance="a", status="timeout"}
        values: 0+1x30 40+10x30
    alert_rule_test:
      - {alertname: MemetagSecondOpinionFailing, eval_time: 38m}
      - alertname: MemetagSecondOpinionFailing
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: 100% of doubtful memes get no second opinion.
              runbook: docs/monitoring.md#memetagsecondopinionfailing

  - name: the shadow bundle is laxer
    interval: 1m
    input_series:
      - series: memetag_shadow_posts_total{job="memetag", instance="a", result="agree"}
        values: 0+16x60
      - series: memetag_shadow_posts_total{job="memetag", instance="a", result="laxer"}
        values: 0+4x60
      - series: memetag_shadow_posts_total{job="memetag", instance="a", result="skipped"}
        values: 0+99x60
    alert_rule_test:
      - {alertname: MemetagShadowDisagrees, eval_time: 20m}
      - alertname: MemetagShadowDisagrees
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations:
              summary: The shadow bundle would decide 20% of posts otherwise.
              runbook: docs/monitoring.md#memetagshadowdisagrees

  - name: the card fills
    interval: 1m
    input_series:
      - series: memetag_gpu_memory_total_bytes{job="memetag", instance="a"}
        values: 100x30
      - series: memetag_gpu_memory_used_bytes{job="memetag", instance="a"}
        values: 60x9 98x20
    alert_rule_test:
      - {alertname: MemetagGpuMemory, eval_time: 19m}
      - alertname: MemetagGpuMemory
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, job: memetag, instance: a}
            exp_annotations:
              summary: The card of a is nearly full.
              runbook: docs/monitoring.md#memetaggpumemory
