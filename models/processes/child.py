"""The parent's side of one process of models."""

import itertools
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from memetag.models.errors import BadPost, BundleError
from memetag.models.job import Job, Outcome
from memetag.models.processes.server import LoadedBundle, ModelFailure, Server, packed, received
from memetag.models.settings import ModelSettings

if TYPE_CHECKING:
    from memetag.models.runtime.device import Runtime

# Not multiprocessing, which would run the caller's script again in the child.
_PROGRAM = "from memetag.models.processes.server import serve; serve({})"


class _Call(NamedTuple):
    answer: Future[Any]
    shadow: str | None


class Child:
    """No call waits. Its future raises `ModelFailure` if the models raise or the process ends.

    Threads may share it. Nothing limits the calls in hand: the callers do.
    """

    def __init__(self, process: subprocess.Popen[bytes], connection: socket.socket) -> None:
        self.ended: Future[ModelFailure] = _promised()
        self._process = process
        self._connection = connection
        self._numbers = itertools.count()
        self._waiting: dict[int, _Call] = {}
        self._outgoing: SimpleQueue[bytes | None] = SimpleQueue()
        for work in (self._send, self._listen):
            threading.Thread(target=work, name="memetag-child", daemon=True).start()

    @classmethod
    def start(cls) -> Self:
        """It ends with this process."""
        # Each core has a post of its own, so none can help another's.
        threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], "1")
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # whatever the caller's default timeout
        with theirs:
            theirs.setblocking(True)
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM.format(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | threads | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                process_group=0,  # Ctrl-C is for the parent
            )
        return cls(process, ours)

    @property
    def in_hand(self) -> int:
        return len(self._waiting)

    def prepare(self, work: Callable[[], None]) -> Future[None]:
        """It is done before any later call."""
        return self._call(Server.prepare, work)

    def load(self, settings: ModelSettings, canary: Job) -> Future[LoadedBundle]:
        """Done once the bundle has judged the canary. Other calls are served meanwhile."""
        return self._call(Server.load, settings, canary)

    def keep(self, bundles: Collection[str]) -> None:
        self._call(Server.keep, list(bundles))
        for number, call in self._waiting.copy().items():
            if call.shadow and call.shadow not in bundles:  # it may have hung, and never answer
                self._settle(number, ModelFailure("model_timeout", "the shadow was dropped"))

    def assess(
        self, bundle: str, jobs: Sequence[Job], *, in_shadow: bool = False
    ) -> Future[list[Outcome | BadPost]]:
        shadow = bundle if in_shadow else None
        return self._call(Server.assess, bundle, jobs, in_shadow, shadow=shadow)

    def picture_to_send(self, image: bytes) -> Future[bytes | None]:
        return self._call(Server.shrink, image)

    def card_memory(self) -> Future[tuple[int, int]]:
        """The bytes in use on the GPU, and in all. Both are 0 on a CPU."""
        return self._call(Server.measure_card)

    def kill(self) -> None:
        self._process.kill()

    def _call(
        self, method: Callable[..., None], *arguments: object, shadow: str | None = None
    ) -> Future[Any]:
        number, answer = next(self._numbers), _promised()
        message = packed(number, method, arguments)
        self._waiting[number] = _Call(answer, shadow)
        if self.ended.done():  # asked second, so that either this thread or `_listen` settles it
            self._settle(number, self.ended.result())
        else:
            self._outgoing.put(message)
        return answer

    def _send(self) -> None:
        with self._connection:
            while message := self._outgoing.get():
                with suppress(OSError):  # the process has ended, which `_listen` reports
                    self._connection.sendall(message)

    def _listen(self) -> None:
        try:
            for number, answer in received(self._connection):
                self._settle(number, answer)
        finally:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            self.kill()
            failure = ModelFailure("model_crash", f"exit status {self._process.wait()}")
            self.ended.set_result(failure)
            self._outgoing.put(None)
            for number in self._waiting.copy():
                self._settle(number, failure)

    def _settle(self, number: int, answer: object) -> None:
        if not (call := self._waiting.pop(number, None)):
            return
        if isinstance(answer, Exception):
            call.answer.set_exception(answer)
        else:
            call.answer.set_result(answer)


def settings_alike(settings: ModelSettings, first: "Runtime | LoadedBundle") -> ModelSettings:
    """The others follow the first process, in which the card may have failed its check."""
    device = "cuda" if first.batched else "cpu"
    return settings.model_copy(update={"processes": first.processes, "device": device})


def check_alike(loaded: LoadedBundle, scores_fingerprint: str) -> None:
    """Or a post's scores would depend on the process that it went to."""
    if loaded.scores_fingerprint != scores_fingerprint:
        raise BundleError(
            "The processes did not load the same models on the same device: check that the bundle "
            "is not being rewritten, or lower --processes if the card is out of memory."
        )


def _promised() -> Future[Any]:
    """A future that no caller can cancel."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
