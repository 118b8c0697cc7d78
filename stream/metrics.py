"""Prometheus metrics. No label holds anything that a poster chose."""

from typing import get_args

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

from memetag.models.policy import Decision
from memetag.models.verdict import Verdict

disable_created_metrics()  # type: ignore[no-untyped-call]

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

LATENCY = Histogram(
    "memetag_latency_seconds",
    "From a post's timestamp to its verdict.",
    buckets=(*_SECONDS, 300, 1800, 7200),
)
STAGE = Histogram("memetag_stage_seconds", "Time in each stage.", ["stage"], buckets=_SECONDS)
BATCH_SIZE = Histogram(
    "memetag_batch_size", "Images in a batch for the models.", buckets=[2**n for n in range(9)]
)
SCORE = Histogram("memetag_score", "Scores.", ["score"], buckets=[n / 20 for n in range(1, 21)])

VERDICTS = Counter("memetag_verdicts", "Verdicts that the broker acknowledged.", ["decision"])
GATE = Counter("memetag_gate", "Images with text, by the gate's answer.", ["result"])
CACHE = Counter("memetag_cache_lookups", "Posts, by what was already known of them.", ["result"])
CACHE_ERRORS = Counter("memetag_cache_errors", "Failed Redis calls and bad entries.", ["cause"])
DEAD_LETTERS = Counter("memetag_dead_letters", "Dead letters.", ["cause"])
RETRIES = Counter("memetag_url_retries", "Failed downloads that will be tried again.")
LOST = Counter("memetag_lost_records", "Offsets that retention deleted unjudged.", ["topic"])
MODEL_RESTARTS = Counter("memetag_model_restarts", "Restarts of the model process.")

LAG = Gauge("memetag_consumer_lag", "Records not yet judged.", ["topic", "partition"])
OLDEST = Gauge(
    "memetag_oldest_unjudged_seconds", "Age of the oldest post in this worker's hands.", ["topic"]
)
STALLED = Gauge("memetag_stalled_seconds", "Since this worker last committed or was caught up.")
MODEL = Gauge("memetag_model_info", "The bundle in use.", ["model"])

# A series that first appears at 1 shows no increase, so an alert would miss its first event.
for _decision in get_args(Decision):
    VERDICTS.labels(_decision)
for _result in ("meme", "not_meme"):
    GATE.labels(_result)
for _result in ("scores", "features", "in_flight", "miss"):
    CACHE.labels(_result)
for _cause in ("unavailable", "garbage"):
    CACHE_ERRORS.labels(_cause)


def count(verdict: Verdict) -> None:
    VERDICTS.labels(verdict.decision).inc()
    if verdict.posted_at:
        LATENCY.observe(max(0.0, (verdict.judged_at - verdict.posted_at).total_seconds()))
    if verdict.is_meme is not None:
        GATE.labels("meme" if verdict.is_meme else "not_meme").inc()
    if verdict.error:
        DEAD_LETTERS.labels(verdict.error.code).inc()
    for name, score in verdict.scores:
        if score is not None:
            SCORE.labels(name).observe(score)
