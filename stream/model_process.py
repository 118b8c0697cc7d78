"""The models, in a child process that can be killed when a post hangs or crashes them."""

import asyncio
import logging
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from memetag.models.errors import BadPost, SetupError
from memetag.models.job import Job, Outcome
from memetag.models.settings import ModelSettings
from memetag.models.verdict import Judge
from memetag.stream import logs

if TYPE_CHECKING:
    from memetag.models.pipeline import Pipeline

LANES = 2  # batches at once: the second keeps the cores busy while the first one finishes

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Loaded:
    """All that the parent, which never imports torch, needs to know of the models."""

    judge: Judge
    features_fingerprint: str
    scores_fingerprint: str


class ModelFailure(Exception):
    """The process hung, died or raised. Whether a post is to blame is not yet known."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message


class ModelProcess:
    def __init__(self, settings: ModelSettings, canary: Job) -> None:
        context = multiprocessing.get_context("spawn")
        self._lanes, theirs = zip(*(context.Pipe() for _ in range(LANES)), strict=True)
        arguments = (settings, canary, theirs)
        self._child = context.Process(target=_serve, args=arguments, name="memetag-models")
        self._child.start()
        for end in theirs:
            end.close()

    async def loaded(self) -> Loaded:
        """Waits until the models are loaded and have judged the canary."""
        try:
            loaded: Loaded = await self._exchange(0, None)
        except ModelFailure as failure:
            raise SetupError(
                f"The models cannot judge even a known good image ({failure.message}), so no post "
                "is to blame: check the device, the memory limit and the log above."
            ) from None
        return loaded

    async def assess(
        self, lane: int, jobs: Sequence[Job], seconds: float
    ) -> list[Outcome | BadPost]:
        """After a `ModelFailure` or a cancellation, the process is fit only to be killed."""
        try:
            async with asyncio.timeout(seconds):
                results: list[Outcome | BadPost] = await self._exchange(lane, jobs)
        except TimeoutError:
            raise ModelFailure("model_timeout", f"no answer in {seconds:g} s") from None
        return results

    def kill(self) -> None:
        self._child.kill()
        self._child.join(5)

    async def _exchange(self, lane: int, jobs: Sequence[Job] | None) -> Any:
        def exchange() -> Any:
            try:
                if jobs:
                    self._lanes[lane].send(jobs)
                return self._lanes[lane].recv()
            except (EOFError, OSError):
                self._child.join(5)
                return ModelFailure("model_crash", f"exit status {self._child.exitcode}")

        reply = await asyncio.to_thread(exchange)
        if isinstance(reply, Exception):
            raise reply
        return reply


def _serve(settings: ModelSettings, canary: Job, lanes: Sequence[Connection]) -> None:
    # A terminal or systemd signals the whole group, and the parent needs the models to drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent).start()
    logs.configure()
    try:
        from memetag.models.pipeline import Pipeline

        pipeline = Pipeline.load(settings)
        if isinstance(result := pipeline.assess([canary])[0], BadPost):
            raise RuntimeError(f"The canary was refused: {result}")
    except SetupError as error:
        lanes[0].send(error)
        return
    except Exception as error:
        log.exception("The models failed with no post in hand")
        lanes[0].send(ModelFailure("model_crash", type(error).__name__))
        return
    lanes[0].send(
        Loaded(
            judge=pipeline.judge,
            features_fingerprint=pipeline.features_fingerprint,
            scores_fingerprint=pipeline.scores_fingerprint,
        )
    )
    threads = [threading.Thread(target=_serve_lane, args=(pipeline, lane)) for lane in lanes]
    for thread in threads:
        thread.start()
    # Once the main thread has ended, thread pools refuse new work.
    for thread in threads:
        thread.join()


def _serve_lane(pipeline: "Pipeline", lane: Connection) -> None:
    try:
        while True:
            lane.send(_attempt(pipeline, lane.recv()))
    except (EOFError, OSError):
        return  # the parent has gone


def _attempt(pipeline: "Pipeline", jobs: list[Job]) -> Sequence[Outcome | BadPost] | ModelFailure:
    try:
        return pipeline.assess(jobs)
    except Exception as error:  # noqa: BLE001 (the parent finds out who is to blame)
        # Without the exception's message, which may quote the words in a picture.
        where = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        log.error("The models raised %s at:\n%s", type(error).__name__, where)
        return ModelFailure("model_crash", type(error).__name__)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)
