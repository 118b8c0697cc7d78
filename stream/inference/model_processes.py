"""The worker's models, in child processes that can be killed when a post hangs or crashes them.

They stand and fall together: when one fails, all are replaced.
"""

from asyncio import FIRST_COMPLETED, Future, gather, wait, wrap_future
from collections.abc import Collection, Sequence
from functools import partial
from typing import NoReturn

from memetag.models.errors import BadPost, SetupError
from memetag.models.job import Job, Outcome
from memetag.models.processes.child import Child, check_alike, settings_alike
from memetag.models.processes.server import LoadedBundle, ModelFailure
from memetag.models.settings import ModelSettings
from memetag.stream import logs
from memetag.stream.settings import WorkerSettings


class ModelProcesses:
    """Any call raises `ModelFailure` if the models raise or their process ends."""

    def __init__(self, settings: WorkerSettings) -> None:
        self.bundles: dict[str, LoadedBundle] = {}
        self._settings = settings
        self._children: list[Child] = []
        self._ends: list[Future[ModelFailure]] = []
        # The first takes all work that may need much memory, so that one bound covers it.
        self._first = self._start()

    async def load(self, settings: ModelSettings, canary: Job) -> LoadedBundle:
        """Returns once the bundle has judged the canary. Other calls are served meanwhile."""
        # The first alone finds how many the host needs, and converts what the cache lacks.
        loaded = await wrap_future(self._first.load(settings, canary))
        while len(self._children) < loaded.processes:
            self._start()
        alike = settings_alike(settings, loaded)
        loading = [wrap_future(child.load(alike, canary)) for child in self._children[1:]]
        await gather(*loading, return_exceptions=True)
        try:
            for other in loading:
                check_alike(other.result(), loaded.scores_fingerprint)
        except (SetupError, ModelFailure):
            self._drop_other_bundles()  # or those that did load it would hold its memory
            raise
        self.bundles[loaded.name] = loaded
        return loaded

    def keep(self, bundles: Collection[str]) -> None:
        if self.bundles.keys() - bundles:
            self.bundles = {name: b for name, b in self.bundles.items() if name in bundles}
            self._drop_other_bundles()

    def assess(
        self, bundle: LoadedBundle, jobs: Sequence[Job], *, in_shadow: bool = False
    ) -> Future[list[Outcome | BadPost]]:
        """It is sent at once, so it comes before any `keep` that drops its bundle."""
        light = all(job.lane == "light" for job in jobs)
        child = min(self._children, key=lambda child: child.in_hand) if light else self._first
        return wrap_future(child.assess(bundle.name, jobs, in_shadow=in_shadow))

    async def picture_to_send(self, image: bytes) -> bytes | None:
        return await wrap_future(self._first.picture_to_send(image))

    async def card_memory(self) -> tuple[int, int]:
        return await wrap_future(self._first.card_memory())

    @property
    def ended(self) -> bool:
        return any(child.ended.done() for child in self._children)

    async def watch(self) -> NoReturn:
        done, _ = await wait(self._ends, return_when=FIRST_COMPLETED)
        raise done.pop().result()

    async def kill(self) -> None:
        for child in self._children:
            child.kill()
        await wait(self._ends)

    def _drop_other_bundles(self) -> None:
        for child in self._children:
            child.keep(self.bundles)

    def _start(self) -> Child:
        child = Child.start()
        child.prepare(partial(logs.configure, self._settings))
        self._children.append(child)
        self._ends.append(wrap_future(child.ended))
        return child
