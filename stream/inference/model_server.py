"""The inside of the model process, and what it can be asked. Requests are answered in any order."""

import gc
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import traceback
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from memetag.models.errors import BadPost, SetupError
from memetag.models.job import Job
from memetag.models.verdict import Judge
from memetag.stream import logs
from memetag.stream.settings import WorkerSettings

if TYPE_CHECKING:
    from memetag.models.pipeline import Pipeline

LENGTH_BYTES = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Loaded:
    """All that the parent, which never imports torch, needs to know of a bundle in the process."""

    judge: Judge
    features_fingerprint: str
    scores_fingerprint: str
    threads: int
    batched: bool
    heavy_threads: int  # beside `threads`
    settings: WorkerSettings = field(repr=False)  # that load it again

    @property
    def name(self) -> str:
        return self.judge.model


@dataclass(frozen=True)
class Load:
    settings: WorkerSettings
    canary: Job


@dataclass(frozen=True)
class Assess:
    bundle: str
    jobs: Sequence[Job]
    in_shadow: bool = False


@dataclass(frozen=True)
class Keep:
    """Drop the other bundles, once the work that was sent for them is done."""

    bundles: Collection[str]


@dataclass(frozen=True)
class MeasureCard:
    """Answered with the bytes in use and in all, which are 0 on a CPU."""


Question = Load | Assess | Keep | MeasureCard


class ModelFailure(Exception):
    """The process hung, died or raised. Whether a post is to blame is not yet known."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


def pack(number: int, message: object) -> bytes:
    data = pickle.dumps((number, message), pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(LENGTH_BYTES) + data


def serve(connection: socket.socket, settings: WorkerSettings) -> None:
    # A terminal or systemd signals the whole group, and the parent needs the models to drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent).start()
    logs.configure(settings)
    # Read when torch is imported. Each core has a post of its own, so none can help another's.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    # This process starts no other. Under "spawn", a lock such as that of a download's progress bar
    # is a named semaphore, which leaks when the process is killed.
    multiprocessing.set_start_method("fork", force=True)
    server = _Server(connection)
    with connection.makefile("rb") as questions:
        while length := int.from_bytes(questions.read(LENGTH_BYTES)):
            server.take(*pickle.loads(questions.read(length)))


class _Server:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._pipelines: dict[str, Pipeline] = {}
        self._chores = ThreadPoolExecutor(1, "memetag-chores")
        self._light: ThreadPoolExecutor
        self._heavy: ThreadPoolExecutor
        # Each shadow has threads of its own, so a hung one holds up no post and no later shadow.
        self._shadows: dict[str, ThreadPoolExecutor] = {}
        self._on_card = False

    def take(self, number: int, question: Question) -> None:
        match question:
            case Assess(bundle, jobs, in_shadow):
                work = partial(self._pipelines[bundle].assess, jobs)
                self._threads_for(bundle, jobs, in_shadow).submit(self._answer, number, work)
            case Load():
                # A thread of its own, so that one that hangs keeps no later bundle waiting.
                load = partial(self._load, question)
                threading.Thread(target=self._answer, args=(number, load)).start()
            case MeasureCard():
                self._chores.submit(self._answer, number, self._measure_card)
            case Keep(bundles):
                for name in self._pipelines.keys() - bundles:
                    del self._pipelines[name]
                    if threads := self._shadows.pop(name, None):
                        threads.shutdown(wait=False, cancel_futures=True)

    def _threads_for(self, bundle: str, jobs: Sequence[Job], in_shadow: bool) -> ThreadPoolExecutor:
        if not in_shadow:
            return self._heavy if jobs[0].lane == "heavy" else self._light
        if bundle not in self._shadows:
            self._shadows[bundle] = ThreadPoolExecutor(self._pipelines[bundle].runtime.threads)
        return self._shadows[bundle]

    def _answer(self, number: int, work: Callable[[], object]) -> None:
        try:
            answer = pack(number, work())
        except SetupError as error:
            answer = pack(number, error)
        except BaseException as error:  # noqa: BLE001 (the parent finds out who is to blame)
            # Without the exception's message, which may quote the words in a picture.
            where = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            log.error("The models raised %s at:\n%s", type(error).__name__, where)
            answer = pack(number, ModelFailure("model_crash", type(error).__name__))
        with self._sending:
            self._connection.sendall(answer)

    def _load(self, question: Load) -> Loaded | ModelFailure:
        gc.collect()  # a bundle that was dropped may be waiting in a cycle
        try:
            from joblib import cpu_count

            from memetag.models.pipeline import Pipeline

            pipeline = Pipeline.load(question.settings)
            if isinstance(result := pipeline.assess([question.canary])[0], BadPost):
                raise RuntimeError(f"The canary was refused: {result}")
        except SetupError:
            raise
        except Exception as error:
            log.exception("The models failed with no post in hand")
            return ModelFailure("model_crash", type(error).__name__)
        runtime = pipeline.runtime
        # One for each core, so that a heavy post never waits long for one while its time runs.
        heavy_threads = min(runtime.threads, cpu_count())
        if not self._pipelines:
            self._light = ThreadPoolExecutor(runtime.threads)
            self._heavy = ThreadPoolExecutor(heavy_threads)
            self._on_card = runtime.device == "cuda"
        self._pipelines[pipeline.judge.model] = pipeline
        return Loaded(
            judge=pipeline.judge,
            features_fingerprint=pipeline.features_fingerprint,
            scores_fingerprint=pipeline.scores_fingerprint,
            threads=runtime.threads,
            batched=runtime.batched,
            heavy_threads=heavy_threads,
            settings=question.settings,
        )

    def _measure_card(self) -> tuple[int, int]:
        if not self._on_card:
            return 0, 0
        import torch

        free, total = torch.cuda.mem_get_info()
        return total - free, total


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)
