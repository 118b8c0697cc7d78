"""The path of a question: a stored answer, a copy in flight, or one request within the limits."""

import asyncio
import hashlib
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Protocol

from cachetools import LRUCache

from memetag.models.errors import BadPost
from memetag.models.opinion import prompt
from memetag.models.opinion.doubts import WINDOW, Question
from memetag.models.opinion.endpoint import Endpoint, EndpointError
from memetag.models.opinion.opinions import Opinion
from memetag.models.settings import OpinionSettings
from memetag.models.verdict import OpinionStatus

SIDE, FRAMES = 768, 4  # of the picture that is sent
ADVICE = (
    "check --second-opinion-url, --second-opinion-model and --second-opinion-key, and that the "
    "model takes images and a JSON schema"
)
_MINUTE = 60
_IMAGE_BYTES_IN_HAND = 64 * 2**20  # of those that wait to be shrunk
_MARGIN = 1.5  # times the latest answer's duration, which a question that queued must have left
_REFUSALS_SECONDS = 60  # for which a meme that got no usable answer is not asked about again

log = logging.getLogger(__name__)
# By `Question.at`. Each is done within the deadline. Copies share them, so cancel none.
Asked = Mapping[int, asyncio.Future[Opinion]]
_Picture = asyncio.Future[bytes | None]


def picture_to_send(image: bytes) -> bytes | None:
    """None for a file with no picture. It decodes, which a worker leaves to its model process."""
    from memetag.models.images.shrinking import small_jpeg

    try:
        return small_jpeg(image, SIDE, FRAMES)
    except BadPost:
        return None


class Answers(Protocol):
    """Where answers are stored. `asker` stands for the model and all that it is told."""

    async def opinions(self, asker: str, keys: Sequence[str]) -> dict[str, Opinion]: ...

    async def put_opinion(self, asker: str, key: str, opinion: Opinion) -> None: ...


class Adviser:
    """For one event loop. A `patient` one waits for the cap and for a busy server."""

    def __init__(
        self,
        settings: OpinionSettings,
        answers: Answers,
        shrink: Callable[[bytes], Awaitable[bytes | None]],
        *,
        patient: bool = False,
        on_request: Callable[[float], None] = lambda seconds: None,
    ) -> None:
        url, model = settings.second_opinion_url, settings.second_opinion_model
        assert url and model
        self._model, self._answers, self._shrink = model, answers, shrink
        self._patient, self._on_request = patient, on_request
        self._seconds = seconds = settings.second_opinion_timeout
        key = settings.second_opinion_key
        self._endpoint = Endpoint(url, model, key, seconds=seconds, patient=patient)
        self._rules = prompt.rules(settings.second_opinion_policy)
        told = repr((model, self._rules, prompt.SCHEMA, SIDE, FRAMES))
        self._asker = hashlib.sha256(told.encode()).hexdigest()[:16]
        self._connections = asyncio.Semaphore(settings.second_opinion_connections)
        self._cap = _Cap(settings.second_opinion_per_minute)
        self._shrinking: dict[_Picture, int] = {}  # the size of each one's image
        self._resting_until = 0.0
        self._latest_seconds = 0.0  # that an answer took
        self.last_failure = ""
        self._flights: dict[str, asyncio.Future[Opinion]] = {}  # by meme
        self._answered_as: LRUCache[str, str] = LRUCache(WINDOW)  # the key of a meme's asked copy

    async def stored(self, keys: Sequence[str]) -> dict[str, Opinion]:
        return await self._answers.opinions(self._asker, keys) if keys else {}

    async def begin(self, questions: Sequence[Question], images: Sequence[bytes | None]) -> Asked:
        found = await asyncio.gather(*map(self._recall, questions))
        stored = {q.key: opinion for q, opinion in zip(questions, found, strict=True) if opinion}
        return self.begin_with(stored, questions, images)

    def begin_with(
        self,
        stored: Mapping[str, Opinion],
        questions: Sequence[Question],
        images: Sequence[bytes | None],
    ) -> Asked:
        """For a caller that has looked for the stored answers."""
        begun = {}
        for question in questions:
            if opinion := stored.get(question.key):
                begun[question.at] = _done(opinion)
            elif question.wanted:
                image = images[question.at] if question.has_picture else None
                begun[question.at] = self._flight(question, image)
        return begun

    def without_answer(self, status: OpinionStatus) -> Opinion:
        return Opinion(status=status, model=self._model)

    async def _recall(self, question: Question) -> Opinion | None:
        """Its own answer, or else a copy's, which then becomes its own."""
        own, copy = question.key, self._answered_as.get(question.meme, question.key)
        stored = await self.stored([own, copy])
        if own not in stored and copy in stored:
            await self._answers.put_opinion(self._asker, own, stored[copy])
        return stored.get(own) or stored.get(copy)

    def _flight(self, question: Question, image: bytes | None) -> asyncio.Future[Opinion]:
        if flight := self._flights.get(question.meme):
            return flight
        if question.has_picture and not image:
            return _done(self.without_answer("no_picture"))
        if not self._patient and (status := self._obstacle(len(image or b""))):
            return _done(self.without_answer(status))
        self._cap.promised.add(question.meme)
        flight = asyncio.create_task(self._opinion(question, self._picture(image)))
        self._flights[question.meme] = flight
        return flight

    def _obstacle(self, image_bytes: int) -> OpinionStatus | None:
        if time.monotonic() < self._resting_until:
            return "rate_limited"
        if not self._cap.has_room():
            return "over_cap"
        unshrunk = sum(self._shrinking.values()) + image_bytes
        return "busy" if unshrunk > _IMAGE_BYTES_IN_HAND else None

    def _picture(self, image: bytes | None) -> _Picture | None:
        """A task of its own, so that nothing holds the image while the endpoint is waited for."""
        if not image:
            return None
        picture = asyncio.ensure_future(self._shrink(image))
        self._shrinking[picture] = len(image)
        picture.add_done_callback(self._shrinking.pop)
        return picture

    async def _opinion(self, question: Question, picture: _Picture | None) -> Opinion:
        opinion = self.without_answer("timeout")
        try:
            async with asyncio.timeout(None if self._patient else self._seconds) as timeout:
                jpeg = await picture if picture else None
                if picture and not jpeg:
                    return self.without_answer("no_picture")
                # A copy's request may have ended since the last look, here or on another worker.
                if known := await self._recall(question):
                    return known
                opinion = await self._request(question, jpeg, timeout.when())
                if opinion.answer:
                    self._answered_as[question.meme] = question.key
                    await self._answers.put_opinion(self._asker, question.key, opinion)
        except TimeoutError:
            if not opinion.answer:
                self._warn(f"no answer in {self._seconds:g} s")
        except EndpointError as error:
            self._warn(error.cause)
            opinion = self.without_answer(error.status)
            if error.status == "rate_limited":
                self._resting_until = time.monotonic() + (error.retry_after or 1)
        finally:
            self._cap.promised.discard(question.meme)
            if opinion.status in ("refused", "invalid"):
                loop = asyncio.get_running_loop()
                loop.call_later(_REFUSALS_SECONDS, self._flights.pop, question.meme)
            else:
                del self._flights[question.meme]
        return opinion

    async def _request(
        self, question: Question, jpeg: bytes | None, deadline: float | None
    ) -> Opinion:
        text = prompt.post_as_data(question.words, question.caption)
        queued, now = self._connections.locked(), asyncio.get_running_loop().time
        async with self._connections:
            # Otherwise, in a long queue, every request would be paid for and then cut off.
            if queued and deadline and deadline - now() < _MARGIN * self._latest_seconds:
                return self.without_answer("busy")
            await self._cap.spend(question.meme)
            started = now()
            try:
                said = await self._endpoint.ask(text, jpeg, rules=self._rules, schema=prompt.SCHEMA)
            finally:
                self._on_request(now() - started)
            self._latest_seconds = now() - started
        return Opinion(status="answered", model=self._model, answer=prompt.answer_in(said))

    def _warn(self, cause: str) -> None:
        self.last_failure = cause
        log.warning("A second opinion failed: %s", cause, extra={"seldom": True})


class _Cap:
    """No 60 seconds hold more requests than this."""

    def __init__(self, per_minute: int) -> None:
        self.promised: set[str] = set()  # memes that were let in and are not yet sent
        self._per_minute = per_minute
        self._sent: deque[float] = deque()

    def has_room(self) -> bool:
        return self._lately() + len(self.promised) < self._per_minute

    async def spend(self, meme: str) -> None:
        """It waits only for a request that was let in without room."""
        while self._lately() >= self._per_minute:  # noqa: ASYNC110 (only time makes room)
            await asyncio.sleep(self._sent[0] + _MINUTE - time.monotonic())
        self._sent.append(time.monotonic())
        self.promised.discard(meme)

    def _lately(self) -> int:
        while self._sent and self._sent[0] <= time.monotonic() - _MINUTE:
            self._sent.popleft()
        return len(self._sent)


def _done(opinion: Opinion) -> asyncio.Future[Opinion]:
    future: asyncio.Future[Opinion] = asyncio.get_running_loop().create_future()
    future.set_result(opinion)
    return future
