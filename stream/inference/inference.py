"""Work for the model process, the bundle that does it, and who is to blame when it fails.

A post is blamed only if the models fail with it in hand, fail on it again alone in a new process,
and then judge a known good image, the canary, in a third. If they fail on the canary, the fault is
the worker's: it ends, and its posts stay in Kafka. The try alone is timed by `models_time`, so a
busy machine gets no post blamed.

Every post is first tried in the light lanes. One that proves heavy comes back as `Heavy`, and waits
here for memory and for a heavy lane. That wait does not count towards the timeout.
"""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, NoReturn

from memetag.models.budget import HEAVY_MEMORY
from memetag.models.captions import Caption
from memetag.models.errors import BadPost, BundleError, SetupError
from memetag.models.job import Job, Outcome
from memetag.models.post import Content
from memetag.models.processes.server import LoadedBundle, ModelFailure
from memetag.models.settings import ModelSettings
from memetag.stream import metrics
from memetag.stream.inference.batching import Batcher, Limiter, Request
from memetag.stream.inference.clock import models_time
from memetag.stream.inference.model_processes import ModelProcesses
from memetag.stream.settings import WorkerSettings

# A CPU gains nothing from a batch, in which a post would wait for the slowest.
_BATCH_ON_A_GPU = 8
_JOBS_FOR_EACH_THREAD = 2  # one waits in the process, so that no thread waits for the parent
_REMEMBERED = 10_000
_CARD_SECONDS = 5

log = logging.getLogger(__name__)


Answer = tuple[LoadedBundle, Outcome | BadPost]  # with the bundle that gave it
Batch = list[Request[Job, Answer]]
# Asked at each restart. True if it has started the models on another bundle, with `switch`.
Switch = Callable[[], Awaitable[bool]]
_Clock = Callable[[float], Coroutine[None, None, None]]  # sleeps for that many of its seconds


class Inference:
    current: LoadedBundle
    _process: ModelProcesses
    _batcher: Batcher[Job, Answer]

    def __init__(self, settings: WorkerSettings, canary: bytes) -> None:
        self.shadow: LoadedBundle | None = None
        self._settings = settings
        self._canary = Job(content=Content(image=canary))
        # Or each repost of one bad image would cost two restarts.
        self._blamed: dict[str, BadPost] = {}
        # Clear while suspects are tried, when other work could get one of them blamed.
        self.steady = asyncio.Event()
        self.on_trial: Callable[[], None] = lambda: None  # every second of a try alone

    async def start(self, settings: WorkerSettings, seconds: float | None = None) -> None:
        """Load the bundle that `settings` name. If that fails, another may be tried."""
        await self.switch(settings, seconds)
        batch = self._settings.batch_size or (_BATCH_ON_A_GPU if self.current.batched else 1)
        self._batcher = Batcher(batch, self._settings.batch_wait_ms / 1000)
        self._lanes = _JOBS_FOR_EACH_THREAD * math.ceil(self.current.threads / batch)
        self.capacity = self._lanes * batch  # posts in the model process at once
        self._heavy: Batcher[Job, Answer] = Batcher(1)
        self._heavy_lanes = self.current.heavy_threads
        self._heavy_slots = Limiter(self._heavy_lanes, HEAVY_MEMORY)

    async def aclose(self) -> None:
        if hasattr(self, "_process"):
            await self._process.kill()

    # Bundles

    def loaded(self, name: str | None) -> LoadedBundle | None:
        return self._process.bundles.get(name) if name and self.steady.is_set() else None

    async def load(self, settings: WorkerSettings) -> LoadedBundle | None:
        """Load and check one more bundle while posts go on. Raises SetupError or ModelFailure.

        None if the process ended meanwhile, which may have been a post's doing.
        """
        process = self._process
        try:
            return await self._load(process, settings, self._settings.load_timeout)
        except ModelFailure:
            if process.ended:
                return None
            raise

    async def switch(self, settings: WorkerSettings, seconds: float | None) -> None:
        """Use this bundle, in a new process. It loads alone there, so a failure is its own."""
        self.use(await self._new_process(settings, seconds), None)

    def use(self, current: LoadedBundle, shadow: LoadedBundle | None) -> None:
        """From the next batch on. Both must be loaded, and every other bundle is dropped."""
        if self._blamed and current is not self.current:
            self._blamed.clear()  # the fault may have been the bundle's
        self.current, self.shadow = current, shadow
        self._process.keep([bundle.name for bundle in (current, shadow) if bundle])
        metrics.name_bundles(current.name, shadow.name if shadow else None)

    # Posts

    async def assess(self, job: Job, memory: int = 0) -> Answer:
        """A heavy job comes with the `memory` that its `Heavy` named."""
        if blame := self._blamed.get(job.content.key):
            return self.current, blame
        if job.lane != "heavy":
            return await self._batcher.ask(job)
        with await self._heavy_slots.acquire(memory):
            return await self._heavy.ask(job)

    async def assess_in_shadow(self, job: Job) -> Answer | None:
        """None if the shadow is gone or fails, for which no post is blamed."""
        if not (shadow := self.shadow) or not self.steady.is_set():
            return None
        try:
            return shadow, (await self._process.assess(shadow, [job], in_shadow=True))[0]
        except (ModelFailure, SetupError) as failure:
            log.debug("The shadow failed: %s", failure)
            return None

    async def picture_to_send(self, image: bytes) -> bytes | None:
        """For a second opinion. None if the process fails meanwhile."""
        await self.steady.wait()
        try:
            return await self._process.picture_to_send(image)
        except ModelFailure:
            return None

    def forgive(self, content: Content | Caption) -> None:
        self._blamed.pop(content.key, None)

    async def run(self, switch: Switch) -> NoReturn:
        while True:
            self.steady.set()
            suspects = await self._until_failure()
            self.steady.clear()
            await self._restart(switch)
            for suspect in suspects:
                await self._try_alone(suspect, switch)

    async def _until_failure(self) -> Batch:
        """Serve on every lane. Returns all that was in hand when one of them failed."""
        in_hand: dict[int, Batch] = {}

        async def serve(lane: int, batcher: Batcher[Job, Answer]) -> NoReturn:
            while True:
                in_hand[lane] = await batcher.take()
                await self._assess(in_hand[lane], asyncio.sleep)
                del in_hand[lane]

        try:
            async with asyncio.TaskGroup() as lanes:
                lanes.create_task(self._process.watch())
                lanes.create_task(self._measure_card())
                batchers = [self._batcher] * self._lanes + [self._heavy] * self._heavy_lanes
                for lane, batcher in enumerate(batchers):
                    lanes.create_task(serve(lane, batcher))
        except* ModelFailure as failures:
            log.warning(
                "The models failed (%s), so each post in hand gets a try alone",
                failures.exceptions[0],
            )
        return [request for batch in in_hand.values() for request in batch]

    async def _try_alone(self, suspect: Request[Job, Answer], switch: Switch) -> None:
        try:
            await self._assess([suspect], partial(models_time, on_tick=self.on_trial))
        except ModelFailure as failure:
            if await self._restart(switch):  # the fault may have been the old bundle's
                await self._try_alone(suspect, switch)
                return
            content = suspect.item.content
            kind = "caption" if isinstance(content, Caption) else "image"
            log.warning("The %s %s makes the models fail: %s", kind, content.sha256, failure)
            blame = BadPost(failure.code, f"The {kind} makes the models fail: {failure}.")
            self._blamed[content.key] = blame
            if len(self._blamed) > _REMEMBERED:
                del self._blamed[next(iter(self._blamed))]
            suspect.answer((self.current, blame))

    async def _assess(self, batch: Batch, clock: _Clock) -> None:
        now, bundle = asyncio.get_running_loop().time(), self.current
        metrics.BATCH_SIZE.observe(len(batch))
        jobs, seconds = [request.item for request in batch], self._settings.batch_timeout
        answer = self._process.assess(bundle, jobs)
        timeout = asyncio.create_task(clock(seconds))
        try:
            either: list[asyncio.Future[Any]] = [answer, timeout]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                timeout.result()
                raise ModelFailure("model_timeout", f"no answer in {seconds:g} s")
            results = answer.result()
        finally:
            answer.cancel()
            timeout.cancel()
        for request, result in zip(batch, results, strict=True):
            metrics.STAGE.labels("queue").observe(now - request.asked_at)
            if isinstance(result, Outcome):
                metrics.count_outcome(result, bundle.judge.policy)
            request.answer((bundle, result))

    async def _measure_card(self) -> NoReturn:
        while True:
            used, total = await self._process.card_memory()
            metrics.GPU_MEMORY_USED.set(used)
            metrics.GPU_MEMORY_TOTAL.set(total)
            await asyncio.sleep(_CARD_SECONDS)

    async def _restart(self, switch: Switch) -> bool:
        """True if that changed the bundle."""
        metrics.MODEL_RESTARTS.inc()
        if await switch():
            return True
        again = await self._new_process(self.current.settings, None)
        if again.scores_fingerprint != self.current.scores_fingerprint:
            # Its scores would be cached and published under the old bundle's name.
            raise SetupError("The bundle changed on disk while in use: start the worker again.")
        self._process.bundles[again.name] = self.current  # whose policy stays as it was read
        self.use(self.current, None)
        return False

    async def _new_process(self, settings: ModelSettings, seconds: float | None) -> LoadedBundle:
        await self.aclose()
        self._process = ModelProcesses(self._settings)
        try:
            return await self._load(self._process, settings, seconds)
        except ModelFailure as failure:
            raise SetupError(
                f"The models cannot judge even a known good image ({failure}), so no post is to "
                "blame: check the device, the memory limit and the log above."
            ) from None

    async def _load(
        self, process: ModelProcesses, settings: ModelSettings, seconds: float | None
    ) -> LoadedBundle:
        try:
            async with asyncio.timeout(seconds):
                return await process.load(settings, self._canary)
        except TimeoutError:
            await process.kill()  # nothing else frees the thread, its locks and its memory
            raise BundleError(
                f"It did not load in {seconds:g} s: check the registry's disk and any download, "
                "or raise --load-timeout."
            ) from None
