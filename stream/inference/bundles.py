"""Keeps a worker on the bundles that the registry points at."""

import asyncio
import logging
import time
from dataclasses import dataclass
from pathlib import Path

from memetag.models.bundles.registry import Registry, State
from memetag.models.errors import BundleError, SetupError
from memetag.models.processes.server import LoadedBundle, ModelFailure
from memetag.stream import metrics
from memetag.stream.inference.inference import Inference
from memetag.stream.settings import WorkerSettings

_POLL_SECONDS = 1
# A shared folder may mend itself, but a bundle that crashes the models costs a restart each try.
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 5, 600

log = logging.getLogger(__name__)


@dataclass
class _Pointer:
    role: str
    name: str | None = None
    wait: float = _FIRST_WAIT_SECONDS
    due: float = 0
    interrupted: bool = False

    def move(self, name: str | None) -> None:
        if name != self.name:
            self.name, self.wait, self.due, self.interrupted = name, _FIRST_WAIT_SECONDS, 0, False
            metrics.BUNDLE_REFUSED.labels(self.role).set(0)

    def postpone(self) -> None:
        self.due = time.monotonic() + self.wait
        self.wait = min(2 * self.wait, _LONGEST_WAIT_SECONDS)

    def refuse(self, cause: Exception | str) -> None:
        self.postpone()
        metrics.BUNDLE_CHANGES.labels("refused").inc()
        metrics.BUNDLE_REFUSED.labels(self.role).set(1)
        log.error("Refused %s as the %s bundle: %s", self.name, self.role, cause)


class Bundles:
    def __init__(self, settings: WorkerSettings, inference: Inference) -> None:
        self._settings = settings
        self._inference = inference
        self._current, self._shadow = _Pointer("current"), _Pointer("shadow")
        self._readable = True

    async def start(self) -> None:
        """Load the first bundle: with a damaged current one, the one that other workers kept."""
        if not (root := self._settings.registry) or self._settings.model:
            await self._inference.start(self._settings)
            return
        state = await asyncio.to_thread(Registry(root).state)
        self._current.move(state.current)
        seconds = self._settings.load_timeout if state.earlier else None
        try:
            await self._inference.start(self._naming(state.current), seconds)
        except SetupError as error:
            if not state.earlier:
                raise
            self._current.refuse(error)
            await self._inference.start(self._naming(state.earlier[-1]))

    async def run(self) -> None:
        while self._settings.registry:
            await self._inference.steady.wait()
            # After a load the pointers are read again, since they may have moved meanwhile.
            if not ((state := await self._read()) and await self._follow(state)):
                await asyncio.sleep(_POLL_SECONDS)

    async def switch(self) -> bool:
        """Restart the models on the current pointer's bundle. False leaves it to the one in use.

        Without this, no bundle could load beside one that keeps crashing the process.
        """
        if self._settings.model or not (state := await self._read()):
            return False
        pointer, before = self._current, self._inference.current
        pointer.move(state.current)
        if pointer.name in (None, before.name) or pointer.due > time.monotonic():
            return False
        # Posts wait for this load, and there must be time to fall back before /healthz fails.
        seconds = min(self._settings.load_timeout, self._settings.stall_timeout / 2)
        try:
            await self._inference.switch(self._naming(pointer.name), seconds)
        except SetupError as error:
            pointer.refuse(error)
            return False
        metrics.BUNDLE_REFUSED.labels(pointer.role).set(0)
        _swapped(before, self._inference.current)
        return True

    async def _read(self) -> State | None:
        if not (root := self._settings.registry):
            return None
        try:
            state = await asyncio.to_thread(Registry(root).state)
        except SetupError as error:
            if self._readable:
                log.error("Staying on %s: %s", self._inference.current.name, error)
                metrics.BUNDLE_REFUSED.labels("current").set(1)
            self._readable = False
            return None
        if not self._readable:
            log.info("The registry can be read again")
            metrics.BUNDLE_REFUSED.labels("current").set(0)
        self._readable = True
        return state

    async def _follow(self, state: State) -> bool:
        """Use what is loaded, and load one bundle that is not. True if there was one."""
        inference = self._inference
        if not (before := inference.loaded(inference.current.name)):
            return False  # the models are restarting
        self._current.move(None if self._settings.model else state.current)
        self._shadow.move(state.shadow)
        current = inference.loaded(self._current.name) or before
        shadow = inference.loaded(self._shadow.name)
        if current is not before:
            _swapped(before, current)
        if shadow and shadow is not inference.shadow:
            log.info("Running %s in shadow", shadow.name)
        inference.use(current, shadow)

        for pointer in (self._current, self._shadow):
            wanted = pointer.name and not inference.loaded(pointer.name)
            if wanted and pointer.due < time.monotonic():
                await self._load(pointer, state)
                return True
        return False

    async def _load(self, pointer: _Pointer, state: State) -> None:
        name = pointer.name
        log.info("Loading %s as the %s bundle", name, pointer.role)
        loading = asyncio.create_task(self._inference.load(self._naming(name)))
        try:
            if not await self._wait_for(loading, state):
                log.info("No longer waiting for %s, since a pointer has moved", name)
                return
            if (loaded := loading.result()) and loaded.name != name:
                raise BundleError("What was loaded has another name: add the bundle again.")
        except (SetupError, ModelFailure) as error:
            pointer.refuse(error)
            return
        finally:
            loading.cancel()
        if loaded:
            metrics.BUNDLE_REFUSED.labels(pointer.role).set(0)
        # A restart tries the current bundle alone, which shows whose the crash was. No post should
        # wait for such a try of a shadow, so one is refused when it is interrupted twice running.
        if pointer is self._shadow:
            if pointer.interrupted and not loaded:
                pointer.refuse("The models' process ended again while it was loading.")
            else:
                pointer.postpone()  # also on success, in case it goes on to crash the models
            pointer.interrupted = not loaded

    async def _wait_for(self, loading: asyncio.Task[LoadedBundle | None], state: State) -> bool:
        """False if a pointer moves first."""
        while True:
            await asyncio.wait([loading], timeout=_POLL_SECONDS)
            now = None if loading.done() else await self._read()
            if loading.done():
                return True
            if now and (now.current, now.shadow) != (state.current, state.shadow):
                return False

    def _naming(self, name: str | None) -> WorkerSettings:
        """Settings that load this bundle wherever the pointers go. None is the one that ships."""
        update = {"model": Path(name)} if name else {"registry": None}
        return self._settings.model_copy(update=update)


def _swapped(before: LoadedBundle, current: LoadedBundle) -> None:
    metrics.BUNDLE_CHANGES.labels("swapped").inc()
    log.info("Judging with %s in place of %s", current.name, before.name)
