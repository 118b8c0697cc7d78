"""The cheapest way to an assessment: a copy in flight, stored scores, stored features, or all."""

from asyncio import Task, create_task, shield
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from memetag.models.assessment import Assessment
from memetag.models.budget import Heavy
from memetag.models.captions import Caption
from memetag.models.copies import Copies
from memetag.models.errors import BadPost
from memetag.models.features import Features
from memetag.models.job import Job
from memetag.models.post import Content
from memetag.models.processes.server import LoadedBundle
from memetag.stream import metrics
from memetag.stream.inference.cache import Cache
from memetag.stream.inference.inference import Inference
from memetag.stream.inference.shadow import Shadow


@dataclass(frozen=True, slots=True)
class Assessed:
    bundle: LoadedBundle  # that gave the result, and so must give the verdict
    result: Assessment | BadPost
    cached: bool = False


class Assessor:
    def __init__(self, cache: Cache, inference: Inference, shadow: Shadow | None = None) -> None:
        self.cache = cache
        self.inference = inference
        self._shadow = shadow
        self._copies: Copies[Task[Assessed]] = Copies()

    async def stored(self, keys: Sequence[str]) -> dict[str, Assessed]:
        """Those of the contents that the current bundle has scored, in one round trip."""
        bundle = self.inference.current
        found = await self.cache.scores(keys, bundle)
        return {key: Assessed(bundle, scores, cached=True) for key, scores in found.items()}

    async def recall(self, key: str) -> Assessment | Features | None:
        return await self.cache.get(key, self.inference.current)

    async def assess(
        self, content: Content | Caption, when_heavy: Callable[[], Awaitable[None]] | None = None
    ) -> Assessed:
        """Cancelling a call cancels those for its copies, so cancel all calls or none.

        `when_heavy` is awaited before the long wait for a heavy lane, by a post and by its copies.
        """
        with ExitStack() as sharing:  # until its end, later copies take each lane's result
            assessed = await self._shared(content, None, sharing)
            if not isinstance(heavy := assessed.result, Heavy):
                return assessed
            if when_heavy:
                await when_heavy()
            return await self._shared(content, heavy, sharing)

    async def _shared(
        self, content: Content | Caption, heavy: Heavy | None, sharing: ExitStack
    ) -> Assessed:
        key = f"{'heavy' if heavy else 'light'}:{content.key}"
        work, is_copy = self._copies.share(key, lambda: create_task(self._find(content, heavy)))
        if not is_copy:
            sharing.callback(self._copies.forget, key)
            return await work
        assessed = await shield(work)
        if not isinstance(assessed.result, Heavy):
            metrics.CACHE.labels("in_flight").inc()
        return replace(assessed, cached=True)

    async def _find(self, content: Content | Caption, heavy: Heavy | None) -> Assessed:
        bundle = self.inference.current
        known = await self.cache.get(content.key, bundle)
        if isinstance(known, Assessment):
            metrics.CACHE.labels("scores").inc()
            return Assessed(bundle, known, cached=True)
        job = Job(content=content, features=known, lane="heavy" if heavy else "light")
        bundle, outcome = await self.inference.assess(job, heavy.memory if heavy else 0)
        if not isinstance(outcome, Heavy):
            metrics.CACHE.labels("features" if known else "miss").inc()
        if isinstance(outcome, BadPost):
            return Assessed(bundle, outcome)
        # Before the verdict, so that whoever has seen it can count on a repost being cached.
        await self.cache.put(content.key, outcome, bundle)
        if self._shadow:
            self._shadow.offer(content, outcome, bundle)
        return Assessed(bundle, outcome.assessment, cached=not outcome.encoded)
