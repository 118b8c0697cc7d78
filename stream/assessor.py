"""The cheapest way to an assessment: a copy in flight, stored scores, stored features, or all."""

import asyncio
from dataclasses import dataclass

from memetag.models.assessment import Assessment
from memetag.models.errors import BadPost
from memetag.models.job import Job
from memetag.models.post import Content
from memetag.stream import metrics
from memetag.stream.cache import Cache
from memetag.stream.inference import Inference


@dataclass(frozen=True)
class Finding:
    result: Assessment | BadPost
    cached: bool = False


class Assessor:
    def __init__(self, cache: Cache, inference: Inference) -> None:
        self._cache = cache
        self._inference = inference
        self._in_flight: dict[str, asyncio.Future[Finding]] = {}

    async def assess(self, content: Content) -> Finding:
        """Cancelling a call cancels those for its copies, so cancel all calls or none."""
        if first := self._in_flight.get(content.key):
            metrics.CACHE.labels("in_flight").inc()
            return Finding((await asyncio.shield(first)).result, cached=True)
        future = self._in_flight[content.key] = asyncio.get_running_loop().create_future()
        try:
            finding = await self._find(content)
            future.set_result(finding)
            return finding
        finally:
            future.cancel()
            del self._in_flight[content.key]

    async def _find(self, content: Content) -> Finding:
        known = await self._cache.get(content.key)
        if isinstance(known, Assessment):
            metrics.CACHE.labels("scores").inc()
            return Finding(known, cached=True)
        metrics.CACHE.labels("features" if known else "miss").inc()
        outcome = await self._inference.assess(Job(content=content, features=known))
        if isinstance(outcome, BadPost):
            return Finding(outcome)
        # Before the verdict, so that whoever has seen it can count on a repost being cached.
        await self._cache.put(content.key, outcome)
        return Finding(outcome.assessment, cached=not outcome.encoded)
