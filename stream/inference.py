"""Batches for the model process, and who is to blame when it fails.

A post is blamed only if the models fail with it in hand, fail on it again alone in a new process,
and then judge a known good image, the canary, in a third. If they fail on the canary, the fault is
the worker's: it ends, and its posts stay in Kafka.
"""

import asyncio
import logging
from typing import NoReturn

from memetag.models.errors import BadPost, SetupError
from memetag.models.job import Job, Outcome
from memetag.models.post import Content
from memetag.stream import metrics
from memetag.stream.batching import Batcher, Request
from memetag.stream.model_process import LANES, Loaded, ModelFailure, ModelProcess
from memetag.stream.settings import WorkerSettings

_REMEMBERED = 10_000

log = logging.getLogger(__name__)
Batch = list[Request[Job, Outcome | BadPost]]


class Inference:
    loaded: Loaded

    def __init__(self, settings: WorkerSettings, canary: bytes) -> None:
        self._settings = settings
        self._canary = Job(content=Content(image=canary))
        self._batcher: Batcher[Job, Outcome | BadPost] = Batcher(
            settings.batch_size, settings.batch_wait_ms / 1000
        )
        # Or each repost of one bad image would cost two restarts.
        self._blamed: dict[str, BadPost] = {}
        self._process = ModelProcess(settings, self._canary)

    async def load(self) -> Loaded:
        self.loaded = await self._process.loaded()
        return self.loaded

    def close(self) -> None:
        self._process.kill()

    async def assess(self, job: Job) -> Outcome | BadPost:
        return self._blamed.get(job.content.key) or await self._batcher.ask(job)

    def forgive(self, content: Content) -> None:
        self._blamed.pop(content.key, None)

    async def run(self) -> NoReturn:
        while True:
            suspects = await self._until_failure()
            await self._restart()
            for suspect in suspects:
                await self._try_alone(suspect)

    async def _until_failure(self) -> Batch:
        """Serve on every lane. Returns all that was in hand when one of them failed."""
        in_hand: dict[int, Batch] = {}

        async def serve(lane: int) -> NoReturn:
            while True:
                in_hand[lane] = await self._batcher.take()
                await self._assess(lane, in_hand[lane])
                del in_hand[lane]

        try:
            async with asyncio.TaskGroup() as lanes:
                for lane in range(LANES):
                    lanes.create_task(serve(lane))
        except* ModelFailure as failures:
            log.warning("The models failed, so each post gets a try alone: %s", failures.exceptions)
        return [request for batch in in_hand.values() for request in batch]

    async def _try_alone(self, suspect: Request[Job, Outcome | BadPost]) -> None:
        try:
            await self._assess(0, [suspect])
        except ModelFailure as failure:
            await self._restart()
            content = suspect.item.content
            log.warning("The image %s makes the models fail: %s", content.sha256, failure.message)
            blame = BadPost(failure.code, f"The image makes the models fail: {failure.message}.")
            self._blamed[content.key] = blame
            if len(self._blamed) > _REMEMBERED:
                del self._blamed[next(iter(self._blamed))]
            suspect.answer(blame)

    async def _assess(self, lane: int, batch: Batch) -> None:
        now = asyncio.get_running_loop().time()
        metrics.BATCH_SIZE.observe(len(batch))
        jobs = [request.item for request in batch]
        results = await self._process.assess(lane, jobs, self._settings.batch_timeout)
        for request, result in zip(batch, results, strict=True):
            metrics.STAGE.labels("queue").observe(now - request.asked_at)
            if isinstance(result, Outcome):
                for stage, seconds in result.seconds.items():
                    metrics.STAGE.labels(stage).observe(seconds)
            request.answer(result)

    async def _restart(self) -> None:
        metrics.MODEL_RESTARTS.inc()
        await asyncio.to_thread(self._process.kill)
        self._process = ModelProcess(self._settings, self._canary)
        if await self._process.loaded() != self.loaded:
            # Its scores would be cached and published under the old bundle's name.
            raise SetupError("The bundle changed on disk while in use: start the worker again.")
