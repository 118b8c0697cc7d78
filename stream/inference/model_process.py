"""The models, in a child process that can be killed when a post hangs or crashes them."""

import asyncio
import itertools
import multiprocessing
import pickle
import socket
from collections.abc import Collection, Sequence
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn, Self

from memetag.models.errors import BadPost
from memetag.models.job import Job, Outcome
from memetag.stream.inference import model_server
from memetag.stream.inference.model_server import Loaded, ModelFailure, Question
from memetag.stream.settings import WorkerSettings


class ModelProcess:
    """Any call raises `ModelFailure` if the models raise or the process ends."""

    def __init__(
        self, child: BaseProcess, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.bundles: dict[str, Loaded] = {}
        self._child = child
        self._writer = writer
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._in_shadow: dict[int, str] = {}  # the bundle, for each waiting call to a shadow
        self._listening = asyncio.create_task(self._listen(reader))

    @classmethod
    async def start(cls, settings: WorkerSettings) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            streams = await asyncio.open_connection(sock=ours)
            child = multiprocessing.get_context("spawn").Process(
                target=model_server.serve, args=(theirs, settings), name="memetag-models"
            )
            child.start()
        return cls(child, *streams)

    async def load(self, settings: WorkerSettings, canary: Job) -> Loaded:
        """Returns once the bundle has judged the canary. Other calls are served meanwhile."""
        loaded: Loaded = await self._ask(model_server.Load(settings, canary))
        self.bundles[loaded.name] = loaded
        return loaded

    def keep(self, bundles: Collection[str]) -> None:
        if dropped := self.bundles.keys() - bundles:
            self.bundles = {name: b for name, b in self.bundles.items() if name not in dropped}
            self._tell(model_server.Keep(list(self.bundles)))
            for number, name in self._in_shadow.items():
                if name in dropped:  # it may have hung, and would never answer
                    self._settle(number, ModelFailure("model_timeout", "the shadow was dropped"))

    async def assess(
        self, bundle: Loaded, jobs: Sequence[Job], *, in_shadow: bool = False
    ) -> list[Outcome | BadPost]:
        question = model_server.Assess(bundle.name, jobs, in_shadow)
        results: list[Outcome | BadPost] = await self._ask(question)
        return results

    async def card_memory(self) -> tuple[int, int]:
        """The bytes in use on the GPU, and in all."""
        memory: tuple[int, int] = await self._ask(model_server.MeasureCard())
        return memory

    @property
    def ended(self) -> bool:
        return self._listening.done()

    async def watch(self) -> NoReturn:
        raise await asyncio.shield(self._listening)

    async def kill(self) -> None:
        self._child.kill()
        self._writer.transport.abort()
        await asyncio.shield(self._listening)

    def _tell(self, question: Question) -> int:
        # Never drained: the callers bound what is in hand.
        number = next(self._numbers)
        if not self._writer.is_closing():
            self._writer.write(model_server.pack(number, question))
        return number

    async def _ask(self, question: Question) -> Any:
        if self.ended:
            await self.watch()
        number = self._tell(question)
        self._waiting[number] = asyncio.get_running_loop().create_future()
        if isinstance(question, model_server.Assess) and question.in_shadow:
            self._in_shadow[number] = question.bundle
        try:
            answer = await self._waiting[number]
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
                length = int.from_bytes(await reader.readexactly(model_server.LENGTH_BYTES))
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
