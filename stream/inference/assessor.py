"""The cheapest way to an assessment: a copy in flight, stored scores, stored features, or all."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from memetag.models.assessment import Assessment
from memetag.models.budget import Heavy
from memetag.models.errors import BadPost
from memetag.models.features import Features
from memetag.models.job import Job
from memetag.models.post import Content
from memetag.stream import metrics
from memetag.stream.inference.cache import Cache
from memetag.stream.inference.inference import Inference
from memetag.stream.inference.model_server import Loaded
from memetag.stream.inference.shadow import Shadow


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
        self._heavy: dict[str, Heavy] = {}  # of those in flight

    async def stored(self, keys: Sequence[str]) -> dict[str, Finding]:
        """Those of the contents that the current bundle has scored, in one round trip."""
        bundle = self._inference.current
        found = await self._cache.scores(keys, bundle)
        return {key: Finding(bundle, scores, cached=True) for key, scores in found.items()}

    async def recall(self, key: str) -> Assessment | Features | None:
        return await self._cache.get(key, self._inference.current)

    async def assess(
        self, content: Content, when_heavy: Callable[[], Awaitable[None]] | None = None
    ) -> Finding:
        """Cancelling a call cancels those for its copies, so cancel all calls or none.

        `when_heavy` is awaited before the long wait for a heavy lane, by a post and by its copies.
        """
        heavy = self._heavy.get(content.key)
        if not heavy:
            finding = await self._once(content, None)
            if not isinstance(finding.result, Heavy):
                return finding
            heavy = finding.result
        if when_heavy:
            await when_heavy()
        while isinstance((finding := await self._once(content, heavy)).result, Heavy):
            pass  # it shared the light try of a later copy
        return finding

    async def _once(self, content: Content, heavy: Heavy | None) -> Finding:
        if first := self._in_flight.get(content.key):
            finding = await asyncio.shield(first)
            if not isinstance(finding.result, Heavy):
                metrics.CACHE.labels("in_flight").inc()
            return replace(finding, cached=True)
        future = self._in_flight[content.key] = asyncio.get_running_loop().create_future()
        if heavy:
            self._heavy[content.key] = heavy
        try:
            finding = await self._find(content, heavy)
            future.set_result(finding)
            return finding
        finally:
            future.cancel()
            del self._in_flight[content.key]
            self._heavy.pop(content.key, None)

    async def _find(self, content: Content, heavy: Heavy | None) -> Finding:
        bundle = self._inference.current
        known = await self._cache.get(content.key, bundle)
        if isinstance(known, Assessment):
            metrics.CACHE.labels("scores").inc()
            return Finding(bundle, known, cached=True)
        job = Job(content=content, features=known, lane="heavy" if heavy else "light")
        bundle, outcome = await self._inference.assess(job, bundle, heavy.memory if heavy else 0)
        if not isinstance(outcome, Heavy):
            metrics.CACHE.labels("features" if known else "miss").inc()
        if isinstance(outcome, BadPost):
            return Finding(bundle, outcome)
        # Before the verdict, so that whoever has seen it can count on a repost being cached.
        await self._cache.put(content.key, outcome, bundle)
        if self._shadow:
            self._shadow.offer(content, outcome, bundle)
        return Finding(bundle, outcome.assessment, cached=not outcome.encoded)
