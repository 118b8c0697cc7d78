"""The cheapest way to an assessment: a copy in flight, stored scores, stored features, or all."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

from memetag.models.assessment import Assessment
from memetag.models.errors import BadPost
from memetag.models.features import Features
from memetag.models.job import Job
from memetag.models.post import Content
from memetag.stream import metrics
from memetag.stream.cache import Cache
from memetag.stream.inference import Inference
from memetag.stream.model_server import Loaded
from memetag.stream.shadow import Shadow


@dataclass(frozen=True, slots=True)
class Finding:
    bundle: Loaded  # that gave the result, and so must give the verdict
    result: Assessment | BadPost
    cached: bool = False


class Assessor:
    def __init__(self, cache: Cache, inference: Inference, shadow: Shadow | None = None) -> None:
        self._cache = cache
        self._inference = inference
        self._shadow = shadow
        self._in_flight: dict[str, asyncio.Future[Finding]] = {}

    async def stored(self, keys: Sequence[str]) -> dict[str, Finding]:
        """Those of the contents that the current bundle has scored, in one round trip."""
        bundle = self._inference.current
        found = await self._cache.scores(keys, bundle)
        return {key: Finding(bundle, scores, cached=True) for key, scores in found.items()}

    async def recall(self, key: str) -> Assessment | Features | None:
        return await self._cache.get(key, self._inference.current)

    async def assess(self, content: Content) -> Finding:
        """Cancelling a call cancels those for its copies, so cancel all calls or none."""
        if first := self._in_flight.get(content.key):
            metrics.CACHE.labels("in_flight").inc()
            return replace(await asyncio.shield(first), cached=True)
        future = self._in_flight[content.key] = asyncio.get_running_loop().create_future()
        try:
            finding = await self._find(content)
            future.set_result(finding)
            return finding
        finally:
            future.cancel()
            del self._in_flight[content.key]

    async def _find(self, content: Content) -> Finding:
        bundle = self._inference.current
        known = await self._cache.get(content.key, bundle)
        if isinstance(known, Assessment):
            metrics.CACHE.labels("scores").inc()
            return Finding(bundle, known, cached=True)
        metrics.CACHE.labels("features" if known else "miss").inc()
        bundle, outcome = await self._inference.assess(Job(content=content, features=known), bundle)
        if isinstance(outcome, BadPost):
            return Finding(bundle, outcome)
        # Before the verdict, so that whoever has seen it can count on a repost being cached.
        await self._cache.put(content.key, outcome, bundle)
        if self._shadow:
            self._shadow.offer(content, outcome, bundle)
        return Finding(bundle, outcome.assessment, cached=not outcome.encoded)
