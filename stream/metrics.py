"""Prometheus metrics. No label holds anything that a poster chose."""

import collections
from collections.abc import Sequence
from datetime import datetime
from functools import cache, lru_cache
from typing import get_args

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

from memetag.models.assessment import Assessment
from memetag.models.job import Outcome
from memetag.models.policy import SECOND_OPINION, Decision, Policy
from memetag.models.verdict import FLAGGED, OpinionStatus, Verdict

disable_created_metrics()  # type: ignore[no-untyped-call]

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_YOUNGEST_SECONDS, _OLDEST_SECONDS = -60, 30 * 86400
_TWENTIETHS = [n / 20 for n in range(1, 21)]

LATENCY = Histogram(
    "memetag_latency_seconds",
    "From a post's timestamp to its verdict.",
    buckets=(*_SECONDS, 300, 1800, 7200),
)
STAGE = Histogram("memetag_stage_seconds", "Time in each stage.", ["stage"], buckets=_SECONDS)
BATCH_SIZE = Histogram(
    "memetag_batch_size", "Images in a batch for the models.", buckets=[2**n for n in range(9)]
)
SCORE = Histogram("memetag_score", "Scores, by bundle.", ["score", "model"], buckets=_TWENTIETHS)
SHADOW_SCORE = Histogram(
    "memetag_shadow_score", "The shadow bundle's scores.", ["score", "model"], buckets=_TWENTIETHS
)
OPINION_REQUESTS = Histogram(
    "memetag_second_opinion_seconds", "Requests for a second opinion.", buckets=_SECONDS[5:]
)

OPINIONS = Counter("memetag_second_opinions", "Parts that sought one, by status.", ["status"])
OPINION_FLAGS = Counter("memetag_second_opinion_flags", "Verdicts that a second opinion flags.")
VERDICTS = Counter("memetag_verdicts", "Verdicts that the broker acknowledged.", ["decision"])
GATE = Counter("memetag_gate", "Images with text, by the gate's answer.", ["result"])
CACHE = Counter("memetag_cache_lookups", "Images and captions, by what was known.", ["result"])
SCHEMA_RETRIES = Counter("memetag_schema_retries", "Failed requests to the Schema Registry.")
CACHE_ERRORS = Counter("memetag_cache_errors", "Failed Redis calls and bad entries.", ["cause"])
DEAD_LETTERS = Counter("memetag_dead_letters", "Dead letters.", ["cause"])
RETRIES = Counter("memetag_url_retries", "Failed downloads that will be tried again.")
LOST = Counter("memetag_lost_records", "Offsets that retention deleted unjudged.", ["topic"])
MODEL_RESTARTS = Counter("memetag_model_restarts", "Restarts of the model process.")
FEEDBACK = Counter("memetag_feedback", "Feedback records, by what became of them.", ["result"])
BANK_MATCHES = Counter("memetag_bank_matches", "Verdicts that name a bank entry.", ["decision"])
CASES = Counter(
    "memetag_case_verdicts", "Flagged verdicts, by their case's age.", ["decision", "case"]
)
REVISIONS = Counter("memetag_revisions", "Posts that a moderator's decision changed.", ["decision"])
BLOCKS_HELD = Counter("memetag_blocks_held", "The model's blocks that the guard made reviews.")
GATE_SAMPLES = Counter(
    "memetag_gate_samples", "Gated-out images scored anyway. A miss was harmful.", ["result"]
)
SHADOW = Counter(
    "memetag_shadow_posts", "Posts, by how the shadow bundle's decision compares.", ["result"]
)
BUNDLE_CHANGES = Counter("memetag_bundle_changes", "Bundles that the registry named.", ["result"])

OPINIONS_WAITING = Gauge("memetag_second_opinions_waiting", "Posts that wait for one.")
LAG = Gauge("memetag_consumer_lag", "Records not yet judged.", ["topic", "partition"])
OLDEST = Gauge(
    "memetag_oldest_unjudged_seconds", "Age of the oldest post in this worker's hands.", ["topic"]
)
STALLED = Gauge("memetag_stalled_seconds", "Since this worker last committed or was caught up.")
MODEL = Gauge("memetag_model_info", "The bundle in use.", ["model"])
SHADOW_MODEL = Gauge("memetag_shadow_model_info", "The bundle in shadow, if any.", ["model"])
BUNDLE_REFUSED = Gauge(
    "memetag_bundle_refused", "1 while this pointer names a bundle that was refused.", ["pointer"]
)
BLOCK_GUARD = Gauge("memetag_block_guard_active", "1 while the model's blocks are over the rate.")
BANK_ENTRIES = Gauge("memetag_bank_entries", "Entries in this worker's copy of the bank.")
BANK_READY = Gauge("memetag_bank_ready", "1 once this worker has caught up with the bank.")
BANK_LAG = Gauge("memetag_bank_lag", "Records of the bank topic that this worker has yet to read.")
BANK_MISSING = Gauge("memetag_bank_missing", "1 while the bank topic is gone.")
FEEDBACK_LAG = Gauge("memetag_feedback_lag", "Feedback records that this worker has yet to apply.")
FEEDBACK_IMAGES = Gauge("memetag_feedback_images", "Blocked images that wait to be looked at.")
REVISIONS_HELD = Gauge("memetag_revisions_held", "Posts whose revision waits for an operator.")
REVISIONS_DELAY = Gauge("memetag_revisions_delay_seconds", "Since revisions were last up to date.")
WINDOW_DISK_FAILED = Gauge("memetag_window_disk_failed", "1 while the index cannot be written.")
WINDOW_IMAGES = Gauge("memetag_window_images", "Images and captions that a decision can reach.")
GPU_MEMORY_USED = Gauge("memetag_gpu_memory_used_bytes", "In use on the card. 0 on a CPU.")
GPU_MEMORY_TOTAL = Gauge("memetag_gpu_memory_total_bytes", "The card's memory. 0 on a CPU.")

# A series that first appears at 1 shows no increase, so an alert would miss its first event.
for _metric, _values in (
    (VERDICTS, get_args(Decision)),
    (OPINIONS, get_args(OpinionStatus)),
    (GATE, ("meme", "not_meme")),
    (CACHE, ("scores", "features", "in_flight", "miss")),
    (CACHE_ERRORS, ("unavailable", "garbage")),
    (FEEDBACK, ("applied", "stale", "refused")),
    (BANK_MATCHES, ("allow", "review", "block")),
    (REVISIONS, get_args(Decision)),
    (GATE_SAMPLES, ("harmless", "miss")),
    (SHADOW, ("agree", "stricter", "laxer", "skipped")),
    (BUNDLE_CHANGES, ("swapped", "refused")),
    (BUNDLE_REFUSED, ("current", "shadow")),
):
    for _value in _values:
        _metric.labels(_value)
for _value in sorted(FLAGGED):
    CASES.labels(_value, "opened")
    CASES.labels(_value, "joined")


def age(posted_at: datetime | None, now: datetime) -> float | None:
    """In seconds. None for a timestamp that tells of a wrong clock or unit, and not of a wait."""
    if not posted_at:
        return None
    seconds = (now - posted_at).total_seconds()
    return max(0.0, seconds) if _YOUNGEST_SECONDS <= seconds <= _OLDEST_SECONDS else None


def count(verdicts: Sequence[Verdict], publishing_seconds: float) -> None:
    """They were published together."""
    STAGE.labels("publish").observe(publishing_seconds)
    for decision, number in collections.Counter(v.decision for v in verdicts).items():
        VERDICTS.labels(decision).inc(number)
    parts = [(part, verdict.model) for verdict in verdicts for part in verdict.parts]
    for is_meme, number in collections.Counter(part.is_meme for part, _ in parts).items():
        if is_meme is not None:
            GATE.labels("meme" if is_meme else "not_meme").inc(number)
    for verdict in verdicts:
        if (latency := age(verdict.posted_at, verdict.judged_at)) is not None:
            LATENCY.observe(latency)
        if SECOND_OPINION in verdict.reasons:
            OPINION_FLAGS.inc()
        for each in (*verdict.parts, verdict.caption):
            if each and each.second_opinion:
                OPINIONS.labels(each.second_opinion.status).inc()
        if verdict.match:
            BANK_MATCHES.labels(verdict.match.decision).inc()
    for part, model in parts:
        for name, score in part.scores:
            if score is not None:
                _scores(name, model).observe(score)


def count_outcome(outcome: Outcome, policy: Policy) -> None:
    for stage, seconds in outcome.seconds.items():
        STAGE.labels(stage).observe(seconds)
    if scores := outcome.assessment.gated_out:
        decision, _ = policy.decide(Assessment(scores=scores))
        GATE_SAMPLES.labels("miss" if decision in FLAGGED else "harmless").inc()


@lru_cache(maxsize=1)  # a scrape must not find a name missing while nothing has changed
def name_bundles(current: str, shadow: str | None) -> None:
    for gauge, name in ((MODEL, current), (SHADOW_MODEL, shadow)):
        gauge.clear()
        if name:
            gauge.labels(name).set(1)


@cache
def _scores(name: str, model: str) -> Histogram:
    """Looking labels up costs as much as counting."""
    return SCORE.labels(name, model)
