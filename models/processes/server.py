"""The child's side: it loads bundles and judges with them. Calls are answered in any order."""

import ctypes
import gc
import logging
import multiprocessing
import os
import pickle
import platform
import signal
import socket
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from memetag.models.errors import BadPost, SetupError
from memetag.models.job import Job
from memetag.models.judge import Judge
from memetag.models.opinion.adviser import picture_to_send
from memetag.models.settings import ModelSettings

if TYPE_CHECKING:
    from memetag.models.pipeline import Pipeline

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LoadedBundle:
    """All that a parent with no models needs to know of a bundle in its children."""

    judge: Judge
    features_fingerprint: str
    scores_fingerprint: str
    scores_wordless: bool  # one of its detectors needs no words
    processes: int
    threads: int  # in all of them
    batched: bool
    heavy_threads: int  # beside `threads`
    settings: ModelSettings = field(repr=False)  # that load it again

    @property
    def name(self) -> str:
        return self.judge.model


@dataclass(eq=False)
class ModelFailure(Exception):
    """The process hung, died or raised. Whether a post is to blame is not yet known."""

    code: str
    message: str

    def __str__(self) -> str:
        return self.message


def packed(*message: object) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


def received(connection: socket.socket) -> Iterator[Any]:
    """Each message, until the other process ends, perhaps in the middle of one."""
    with suppress(EOFError, OSError, pickle.UnpicklingError), connection.makefile("rb") as file:
        while True:
            yield pickle.load(file)


def serve(descriptor: int) -> NoReturn:
    """Until the parent ends."""
    # systemd signals every process of a service, and the parent needs the models to drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # This process starts no other. Under "spawn", a lock such as that of a download's progress bar
    # is a named semaphore, which leaks when the process is killed.
    multiprocessing.set_start_method("fork")
    try:
        Server(socket.socket(fileno=descriptor)).run()
    except Exception:
        log.exception("The models' process could not take a call")
    os._exit(1)  # whatever its threads are doing


class Server:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._pipelines: dict[str, Pipeline] = {}
        self._chores = ThreadPoolExecutor(1, "memetag-chores")
        self._shrinking = ThreadPoolExecutor(1, "memetag-pictures")
        self._light: ThreadPoolExecutor
        self._heavy: ThreadPoolExecutor
        # Each shadow has threads of its own, so a hung one holds up no post and no later shadow.
        self._shadows: dict[str, ThreadPoolExecutor] = {}
        self._on_card = False

    def run(self) -> None:
        for number, method, arguments in received(self._connection):
            method(self, number, *arguments)

    def prepare(self, number: int, work: Callable[[], None]) -> None:
        self._answer(number, work)

    def assess(self, number: int, bundle: str, jobs: Sequence[Job], in_shadow: bool) -> None:
        pipeline = self._pipelines[bundle]
        threads = self._heavy if jobs[0].lane == "heavy" else self._light
        if in_shadow:
            threads = self._shadows.setdefault(bundle, ThreadPoolExecutor(pipeline.runtime.threads))
        threads.submit(self._answer, number, partial(pipeline.assess, jobs))

    def load(self, number: int, settings: ModelSettings, canary: Job) -> None:
        # A thread of its own, so that one that hangs keeps no later bundle waiting.
        work = partial(self._load, settings, canary)
        threading.Thread(target=self._answer, args=(number, work)).start()

    def shrink(self, number: int, image: bytes) -> None:
        self._shrinking.submit(self._answer, number, partial(picture_to_send, image))

    def measure_card(self, number: int) -> None:
        self._chores.submit(self._answer, number, self._card_memory)

    def keep(self, number: int, bundles: Collection[str]) -> None:
        """Drop the other bundles, once the work that was sent for them is done."""
        for name in self._pipelines.keys() - bundles:
            del self._pipelines[name]
            if threads := self._shadows.pop(name, None):
                threads.shutdown(wait=False, cancel_futures=True)
        self._answer(number, lambda: None)

    def _answer(self, number: int, work: Callable[[], object]) -> None:
        try:
            answer = packed(number, work())
        except SetupError as error:
            answer = packed(number, error)
        except BaseException as error:  # noqa: BLE001 (the parent finds out who is to blame)
            # Without the exception's message, which may quote the words in a picture.
            where = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            log.error("The models raised %s at:\n%s", type(error).__name__, where)
            answer = packed(number, ModelFailure("model_crash", type(error).__name__))
        with self._sending, suppress(OSError):  # the parent has ended, and `run` is about to
            self._connection.sendall(answer)

    def _load(self, settings: ModelSettings, canary: Job) -> LoadedBundle | ModelFailure:
        gc.collect()  # a bundle that was dropped may be waiting in a cycle
        try:
            from joblib import cpu_count

            from memetag.models.pipeline import Pipeline

            pipeline = Pipeline.load(settings, shared=True)
            if isinstance(result := pipeline.assess([canary])[0], BadPost):
                raise RuntimeError(f"The canary was refused: {result}")
        except SetupError:
            raise
        except Exception as error:
            log.exception("The models failed with no post in hand")
            return ModelFailure("model_crash", type(error).__name__)
        if platform.libc_ver()[0] == "glibc":  # which would keep all that loading has freed
            ctypes.CDLL(None).malloc_trim(0)
        runtime = pipeline.runtime
        threads = runtime.processes * runtime.threads
        # One for each core, so that a heavy post never waits long for one while its time runs.
        heavy_threads = min(threads, cpu_count())
        if not self._pipelines:
            self._light = ThreadPoolExecutor(runtime.threads)
            self._heavy = ThreadPoolExecutor(heavy_threads)
            self._on_card = runtime.device == "cuda"
        self._pipelines[pipeline.judge.model] = pipeline
        return LoadedBundle(
            judge=pipeline.judge,
            features_fingerprint=pipeline.features_fingerprint,
            scores_fingerprint=pipeline.scores_fingerprint,
            scores_wordless=any(d.needs == "picture" for d in pipeline.bundle.manifest.detectors),
            processes=runtime.processes,
            threads=threads,
            batched=runtime.batched,
            heavy_threads=heavy_threads,
            settings=settings,
        )

    def _card_memory(self) -> tuple[int, int]:
        if not self._on_card:
            return 0, 0
        import torch

        free, total = torch.cuda.mem_get_info()
        return total - free, total
