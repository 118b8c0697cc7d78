"""Keeps a worker on the bundles that the registry points at."""

import asyncio
import logging
import time
from dataclasses import dataclass
from pathlib import Path

from memetag.models.errors import BundleError, SetupError
from memetag.models.registry import Registry, State
from memetag.stream import metrics
from memetag.stream.inference import Inference
from memetag.stream.model_server import ModelFailure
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

    def move(self, name: str | None) -> None:
        if name != self.name:
            self.name, self.wait, self.due = name, _FIRST_WAIT_SECONDS, 0
            metrics.BUNDLE_REFUSED.labels(self.role).set(0)

    def postpone(self) -> None:
        self.due = time.monotonic() + self.wait
        self.wait = min(2 * self.wait, _LONGEST_WAIT_SECONDS)

    def refuse(self, cause: Exception) -> None:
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
        try:
            await self._inference.start(self._naming(state.current))
        except SetupError as error:
            if not state.earlier:
                raise
            self._current.refuse(error)
            self._current.postpone()
            await self._inference.start(self._naming(state.earlier[-1]))

    async def run(self) -> None:
        if not self._settings.registry:
            return
        registry = Registry(self._settings.registry)
        while True:
            await self._inference.steady()
            # After a load the pointers are read again, since they may have moved meanwhile.
            if not ((state := await self._read(registry)) and await self._follow(state)):
                await asyncio.sleep(_POLL_SECONDS)

    async def _read(self, registry: Registry) -> State | None:
        try:
            state = await asyncio.to_thread(registry.state)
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
        if not (before := inference.held(inference.current.name)):
            return False  # the models are restarting
        self._current.move(None if self._settings.model else state.current)
        self._shadow.move(state.shadow)
        current = inference.held(self._current.name) or before
        shadow = inference.held(self._shadow.name)
        if current is not before:
            metrics.BUNDLE_CHANGES.labels("swapped").inc()
            log.info("Judging with %s in place of %s", current.name, before.name)
        if shadow and shadow is not inference.shadow:
            log.info("Running %s in shadow", shadow.name)
        inference.use(current, shadow)

        for pointer in (self._current, self._shadow):
            if pointer.name and not inference.held(pointer.name) and pointer.due < time.monotonic():
                await self._load(pointer)
                return True
        return False

    async def _load(self, pointer: _Pointer) -> None:
        log.info("Loading %s as the %s bundle", pointer.name, pointer.role)
        try:
            await self._inference.load(self._naming(pointer.name))
            if not self._inference.held(pointer.name):
                raise BundleError("What was loaded has another name: add the bundle again.")
        except (SetupError, ModelFailure) as error:
            pointer.refuse(error)
        else:
            metrics.BUNDLE_REFUSED.labels(pointer.role).set(0)
        pointer.postpone()  # also on success, in case it goes on to crash the models

    def _naming(self, name: str | None) -> WorkerSettings:
        """Settings that load this bundle wherever the pointers go. None is the one that ships."""
        update = {"model": Path(name)} if name else {"registry": None}
        return self._settings.model_copy(update=update)
