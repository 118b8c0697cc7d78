"""A pipeline in the caller's process, and as many in children as its runtime has shares."""

import logging
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from joblib import cpu_count

from memetag.models.assessment import Assessment
from memetag.models.budget import Heavy
from memetag.models.captions import Caption
from memetag.models.errors import BadPost, SetupError
from memetag.models.job import Job, Outcome
from memetag.models.pipeline import Pipeline
from memetag.models.post import Content
from memetag.models.processes.child import Child, check_alike, settings_alike
from memetag.models.processes.server import LoadedBundle, ModelFailure
from memetag.models.settings import ModelSettings

_BACKLOG = 4  # parts for each thread. A smaller job is done before a child could load.
_CANARY = Job(content=Caption(text="me on monday"))

log = logging.getLogger(__name__)
Result = Future[Assessment | BadPost]


class Pipelines:
    """Threads may share it. The children end when it is dropped.

    The caller's process judges what a child gives back or leaves undone. So heavy posts all wait
    for one bound on memory, and a child that dies loses no post.
    """

    def __init__(self, pipeline: Pipeline, settings: ModelSettings) -> None:
        """The children start with the first backlog, or now if `settings` give their number."""
        self._pipeline, runtime = pipeline, pipeline.runtime
        self._settings = settings_alike(settings, runtime)
        self._lock = threading.Lock()
        self._vacancies = runtime.processes - 1
        self._children: dict[Child, Future[LoadedBundle]] = {}
        self._here: set[Result] = set()
        threads = min(runtime.processes * runtime.threads, cpu_count())
        self._given_back = ThreadPoolExecutor(threads, "memetag-heavy")
        weakref.finalize(self, _kill, self._children).atexit = False
        if settings.processes:
            self._start()
            for loading in self._children.values():
                self._check(loading)

    @property
    def threads(self) -> int:
        """Those that can take a part now."""
        with self._lock:
            return self._pipeline.runtime.threads * (1 + len(self._ready()))

    def submit(self, content: Content | Caption) -> Result:
        with self._lock:
            child = min(self._ready(), key=lambda child: child.in_hand, default=None)
            if len(self._here) >= _BACKLOG * self._pipeline.runtime.threads:
                self._start()
        if not child or child.in_hand > len(self._here):
            self._here.add(result := self._pipeline.submit(content))
            result.add_done_callback(self._here.discard)
            return result
        result = Future()
        asked = child.assess(self._pipeline.judge.model, [Job(content=content, lane="light")])
        asked.add_done_callback(partial(self._answered, content, result))
        return result

    def _answered(
        self, content: Content | Caption, result: Result, asked: Future[list[Outcome | BadPost]]
    ) -> None:
        if asked.exception() or isinstance(outcome := asked.result()[0], Heavy):
            try:
                self._given_back.submit(_settle, result, partial(self._pipeline.result, content))
            except RuntimeError as error:  # Python is exiting
                result.set_exception(error)
        else:
            result.set_result(outcome if isinstance(outcome, BadPost) else outcome.assessment)

    def _start(self) -> None:
        while self._vacancies:
            self._vacancies -= 1
            child = Child.start()
            self._children[child] = child.load(self._settings, _CANARY)

    def _ready(self) -> list[Child]:
        """A child that has died is replaced at the next backlog. One that cannot load is not."""
        ready = []
        for child, loading in list(self._children.items()):
            if not loading.done():
                continue
            try:
                self._check(loading)
            except SetupError as error:
                log.warning("Going on with one process fewer. %s", error)
                child.kill()
                del self._children[child]
                continue
            if child.ended.done():
                log.warning("A process ended (%s). No post is lost.", child.ended.result())
                self._vacancies += 1
                del self._children[child]
            else:
                ready.append(child)
        return ready

    def _check(self, loading: Future[LoadedBundle]) -> None:
        try:
            check_alike(loading.result(), self._pipeline.scores_fingerprint)
        except ModelFailure as failure:
            raise SetupError(
                f"The models did not load in another process ({failure}): check the memory limit, "
                "or lower --processes."
            ) from None


def _settle(result: Result, work: Callable[[], Assessment | BadPost]) -> None:
    try:
        result.set_result(work())
    except Exception as error:  # noqa: BLE001 (raised again in the caller)
        result.set_exception(error)


def _kill(children: Iterable[Child]) -> None:
    for child in children:
        child.kill()
