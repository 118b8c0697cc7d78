"""The models, in a child process that can be killed when a post hangs or crashes them.

`ModelProcess` is the worker's side and `_Server` the child's. Calls are answered in any order.
"""

import asyncio
import gc
import itertools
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
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any, Concatenate, NoReturn, ParamSpec, Self

from memetag.models.errors import BadPost, SetupError
from memetag.models.job import Job, Outcome
from memetag.models.judge import Judge
from memetag.models.opinion.adviser import picture_to_send
from memetag.stream import logs
from memetag.stream.settings import WorkerSettings

if TYPE_CHECKING:
    from memetag.models.pipeline import Pipeline

_LENGTH_BYTES = 8

log = logging.getLogger(__name__)
_P = ParamSpec("_P")


@dataclass(frozen=True, kw_only=True)
class LoadedBundle:
    """All that the parent, which never imports torch, needs to know of a bundle in the process."""

    judge: Judge
    features_fingerprint: str
    scores_fingerprint: str
    scores_wordless: bool  # one of its detectors needs no words
    threads: int
    batched: bool
    heavy_threads: int  # beside `threads`
    settings: WorkerSettings = field(repr=False)  # that load it again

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


class ModelProcess:
    """Any call raises `ModelFailure` if the models raise or the process ends."""

    def __init__(
        self, child: BaseProcess, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.bundles: dict[str, LoadedBundle] = {}
        self._child = child
        self._writer = writer
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}  # by the call's number
        self._in_shadow: dict[int, str] = {}  # the bundle, for each waiting call to a shadow
        self._listening = asyncio.create_task(self._listen(reader))

    @classmethod
    async def start(cls, settings: WorkerSettings) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            streams = await asyncio.open_connection(sock=ours)
            child = multiprocessing.get_context("spawn").Process(
                target=_serve, args=(theirs, settings), name="memetag-models"
            )
            child.start()
        return cls(child, *streams)

    async def load(self, settings: WorkerSettings, canary: Job) -> LoadedBundle:
        """Returns once the bundle has judged the canary. Other calls are served meanwhile."""
        loaded: LoadedBundle = await self._answer_to(self._call(_Server.load, settings, canary))
        self.bundles[loaded.name] = loaded
        return loaded

    def keep(self, bundles: Collection[str]) -> None:
        if dropped := self.bundles.keys() - bundles:
            self.bundles = {name: b for name, b in self.bundles.items() if name not in dropped}
            self._call(_Server.keep, list(self.bundles))
            for number, name in self._in_shadow.items():
                if name in dropped:  # it may have hung, and would never answer
                    self._settle(number, ModelFailure("model_timeout", "the shadow was dropped"))

    async def assess(
        self, bundle: LoadedBundle, jobs: Sequence[Job], *, in_shadow: bool = False
    ) -> list[Outcome | BadPost]:
        number = self._call(_Server.assess, bundle.name, jobs, in_shadow)
        if in_shadow:
            self._in_shadow[number] = bundle.name
        results: list[Outcome | BadPost] = await self._answer_to(number)
        return results

    async def picture_to_send(self, image: bytes) -> bytes | None:
        jpeg: bytes | None = await self._answer_to(self._call(_Server.shrink, image))
        return jpeg

    async def card_memory(self) -> tuple[int, int]:
        """The bytes in use on the GPU, and in all. Both are 0 on a CPU."""
        used, total = await self._answer_to(self._call(_Server.measure_card))
        return used, total

    @property
    def ended(self) -> bool:
        return self._listening.done()

    async def watch(self) -> NoReturn:
        raise await asyncio.shield(self._listening)

    async def kill(self) -> None:
        self._child.kill()
        self._writer.transport.abort()
        await asyncio.shield(self._listening)

    def _call(
        self, method: Callable[Concatenate["_Server", int, _P], None], *a: _P.args, **k: _P.kwargs
    ) -> int:
        # Never drained: the callers bound what is in hand.
        number = next(self._numbers)
        if not (self.ended or self._writer.is_closing()):
            self._writer.write(_pack(number, method, a, k))
        return number

    async def _answer_to(self, number: int) -> Any:
        self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            answer = await (self.watch() if self.ended else self._waiting[number])
        finally:
            del self._waiting[number]
            self._in_shadow.pop(number, None)
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def _listen(self, reader: asyncio.StreamReader) -> ModelFailure:
        """Hands out answers until the process ends, and then says how it did."""
        try:
            while True:
                length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
                self._settle(*pickle.loads(await reader.readexactly(length)))
        except (EOFError, OSError):
            await asyncio.to_thread(self._child.join, 5)
        failure = ModelFailure("model_crash", f"exit status {self._child.exitcode}")
        for number in self._waiting:
            self._settle(number, failure)
        return failure

    def _settle(self, number: int, answer: object) -> None:
        if (asked := self._waiting.get(number)) and not asked.done():  # or it was cancelled
            asked.set_result(answer)


def _pack(*message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_LENGTH_BYTES) + data


def _serve(connection: socket.socket, settings: WorkerSettings) -> None:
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
    _Server(connection).run()


class _Server:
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
        with self._connection.makefile("rb") as calls:
            while length := int.from_bytes(calls.read(_LENGTH_BYTES)):
                number, method, arguments, options = pickle.loads(calls.read(length))
                method(self, number, *arguments, **options)

    def assess(self, number: int, bundle: str, jobs: Sequence[Job], in_shadow: bool) -> None:
        pipeline = self._pipelines[bundle]
        threads = self._heavy if jobs[0].lane == "heavy" else self._light
        if in_shadow:
            threads = self._shadows.setdefault(bundle, ThreadPoolExecutor(pipeline.runtime.threads))
        threads.submit(self._answer, number, partial(pipeline.assess, jobs))

    def load(self, number: int, settings: WorkerSettings, canary: Job) -> None:
        # A thread of its own, so that one that hangs keeps no later bundle waiting.
        work = partial(self._load, settings, canary)
        threading.Thread(target=self._answer, args=(number, work)).start()

    def shrink(self, number: int, image: bytes) -> None:
        self._shrinking.submit(self._answer, number, partial(picture_to_send, image))

    def measure_card(self, number: int) -> None:
        self._chores.submit(self._answer, number, self._card_memory)

    def keep(self, _: int, bundles: Collection[str]) -> None:
        """Drop the other bundles, once the work that was sent for them is done."""
        for name in self._pipelines.keys() - bundles:
            del self._pipelines[name]
            if threads := self._shadows.pop(name, None):
                threads.shutdown(wait=False, cancel_futures=True)

    def _answer(self, number: int, work: Callable[[], object]) -> None:
        try:
            answer = _pack(number, work())
        except SetupError as error:
            answer = _pack(number, error)
        except BaseException as error:  # noqa: BLE001 (the parent finds out who is to blame)
            # Without the exception's message, which may quote the words in a picture.
            where = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            log.error("The models raised %s at:\n%s", type(error).__name__, where)
            answer = _pack(number, ModelFailure("model_crash", type(error).__name__))
        with self._sending:
            self._connection.sendall(answer)

    def _load(self, settings: WorkerSettings, canary: Job) -> LoadedBundle | ModelFailure:
        gc.collect()  # a bundle that was dropped may be waiting in a cycle
        try:
            from joblib import cpu_count

            from memetag.models.pipeline import Pipeline

            pipeline = Pipeline.load(settings)
            if isinstance(result := pipeline.assess([canary])[0], BadPost):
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
        return LoadedBundle(
            judge=pipeline.judge,
            features_fingerprint=pipeline.features_fingerprint,
            scores_fingerprint=pipeline.scores_fingerprint,
            scores_wordless=any(d.needs == "picture" for d in pipeline.bundle.manifest.detectors),
            threads=runtime.threads,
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


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)
