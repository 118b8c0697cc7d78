"""Second opinions in a worker. A post that waits for one takes nothing that other posts need."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from cachetools import TTLCache
from pydantic_core import to_json

from memetag.models.assessment import Assessment
from memetag.models.judge import Judged
from memetag.models.opinion.adviser import Adviser, Asked
from memetag.models.opinion.doubts import WINDOW, Doubts, key_of
from memetag.models.opinion.opinions import Opinion
from memetag.models.post import Content, Source
from memetag.models.verdict import OpinionStatus
from memetag.stream import metrics
from memetag.stream.inference.assessor import Assessed, Assessor
from memetag.stream.inference.cache import Cache
from memetag.stream.kafka.ledger import Ticket
from memetag.stream.settings import WorkerSettings
from memetag.stream.wire.parser import ParsedPost
from memetag.stream.wire.records import Record

WAITING_BYTES = 64 * 2**20  # for all posts that wait
_BYTES_FOR_A_PART = 16 * 2**10  # beside its words
_DOWNLOADED_BYTES, _DOWNLOADED_SECONDS = 64 * 2**20, 120
_REDIS_CONNECTIONS = 4
_LOOKUP_SECONDS = 1  # by which reposts may be late to see an answer that another worker got

Answers = asyncio.Future[dict[int, Opinion]]  # by `Question.at`
_Requests = tuple[tuple[int, asyncio.Future[Opinion]], ...]


@dataclass
class _Wait:
    """The posts that wait for the same requests."""

    answers: Answers
    drain: asyncio.Future[Opinion]  # only ever cancelled
    posts: int = 0
    size: int = 0


class SecondOpinions:
    def __init__(self, settings: WorkerSettings, assessor: Assessor) -> None:
        self._doubts = Doubts(settings.second_opinion_share)
        timed = metrics.OPINION_REQUESTS.observe
        self._redis = _InRedis(assessor.cache)
        self._adviser = Adviser(
            settings, self._redis, assessor.inference.picture_to_send, on_request=timed
        )
        self._downloaded: TTLCache[tuple[Source, str | None], bytes] = TTLCache(
            _DOWNLOADED_BYTES, _DOWNLOADED_SECONDS, getsizeof=len
        )
        self._questions_again = lru_cache(WINDOW)(self._doubts.questions)
        self._waits: dict[_Requests, _Wait] = {}
        self._waiting_bytes = 0
        metrics.OPINIONS_WAITING.set_function(lambda: sum(w.posts for w in self._waits.values()))

    def keep(self, record: Record, content: Content) -> None:
        """A link's image, from when its slot is given back until the rest of its post is judged."""
        self._downloaded[record.source, content.sha256] = content.image

    async def stored(self, reposts: Mapping[str, Assessed]) -> dict[str, Opinion]:
        """The answers about these contents with no caption, in one round trip at most."""
        found = ((key, each.result) for key, each in reposts.items())
        keys = [key_of(key[:64], r.text) for key, r in found if isinstance(r, Assessment)]
        known = self._redis.looked_up()
        if unknown := [key for key in keys if key not in known]:
            answers = await self._adviser.stored(unknown)
            known |= {key: answers.get(key) for key in unknown}
        return {key: opinion for key in keys if (opinion := known[key])}

    def ask_again(
        self, post: ParsedPost, parts: tuple[Judged, ...], stored: Mapping[str, Opinion]
    ) -> Asked:
        """As `ask`, for a repost with no links and no caption."""
        images = [piece.image if isinstance(piece, Content) else None for piece in post.parts]
        return self._adviser.begin_with(stored, self._questions_again(parts, None), images)

    async def ask(self, post: ParsedPost, parts: Sequence[Judged], caption: Judged | None) -> Asked:
        """It does not wait for the endpoint. Empty if the post is not in doubt."""
        names = [(post.record.source, each.part.sha256) for each in parts]
        downloaded = {name: self._downloaded.pop(name, None) for name in set(names)}
        images = [
            piece.image if isinstance(piece, Content) else downloaded[name]
            for piece, name in zip(post.parts, names, strict=True)
        ]
        return await self._adviser.begin(self._doubts.questions(parts, caption), images)

    def wait(
        self,
        asked: Asked,
        post: ParsedPost,
        ticket: Ticket,
        parts: Sequence[Judged],
        caption: Judged | None,
    ) -> Answers:
        """Done when the answers or their deadline come, or a drain does. Copies share it."""
        requests, loop = tuple(asked.items()), asyncio.get_running_loop()
        size = _size(post, [*parts, caption] if caption else parts)
        fits = self._waiting_bytes + size <= WAITING_BYTES
        if not fits or ticket.ledger.closed or all(each.done() for each in asked.values()):
            answers: Answers = loop.create_future()
            answers.set_result(self._so_far(asked, "interrupted" if fits else "busy"))
            return answers
        if not (wait := self._waits.get(requests)):
            drain = loop.create_future()
            wait = self._waits[requests] = _Wait(loop.create_task(self._wait(asked, drain)), drain)
        ticket.ledger.set_aside(ticket)
        wait.posts += 1
        wait.size += size
        self._waiting_bytes += size
        return wait.answers

    def interrupt(self) -> None:
        """A rebalance stops every post until those in hand are done."""
        for wait in self._waits.values():
            wait.drain.cancel()

    async def _wait(self, asked: Asked, drain: asyncio.Future[Opinion]) -> dict[int, Opinion]:
        try:
            while not drain.done() and (left := [f for f in asked.values() if not f.done()]):
                await asyncio.wait([drain, *left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._waiting_bytes -= self._waits.pop(tuple(asked.items())).size
        return self._so_far(asked, "interrupted")

    def _so_far(self, asked: Asked, otherwise: OpinionStatus) -> dict[int, Opinion]:
        late = self._adviser.without_answer
        return {at: each.result() if each.done() else late(otherwise) for at, each in asked.items()}


class _InRedis:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._connections = asyncio.Semaphore(_REDIS_CONNECTIONS)
        self._looked_up: dict[str, Opinion | None] = {}
        self._stale_at = 0.0

    def looked_up(self) -> dict[str, Opinion | None]:
        """For the caller to fill. It is replaced each second, and when an answer is stored."""
        if (now := time.monotonic()) >= self._stale_at:
            self._looked_up, self._stale_at = {}, now + _LOOKUP_SECONDS
        return self._looked_up

    async def opinions(self, asker: str, keys: Sequence[str]) -> dict[str, Opinion]:
        names = {_name(asker, key): key for key in keys}
        async with self._connections:
            found = await self._cache.read(list(names), _opinion)
        return {names[name]: opinion for name, opinion in found.items()}

    async def put_opinion(self, asker: str, key: str, opinion: Opinion) -> None:
        async with self._connections:
            await self._cache.write({_name(asker, key): opinion.model_dump_json().encode()})
        self._looked_up = {}


def _name(asker: str, key: str) -> str:
    return f"memetag:opinions:{asker}:{key}"


@lru_cache(maxsize=WINDOW)  # for reposts
def _opinion(value: bytes) -> Opinion:
    return Opinion.model_validate_json(value)


def unloaded(post: ParsedPost) -> ParsedPost:
    """All that a verdict needs of a post with no failure, which is none of its images."""
    record = replace(post.record, key=None, value=None, headers=post.record.trace)
    return post._replace(record=record, parts=())


def _size(post: ParsedPost, pieces: Sequence[Judged]) -> int:
    """An estimate from above. A character takes up to 4 bytes, and a text is held twice."""
    words = sum(len(each.found.text) for each in pieces)
    return _BYTES_FOR_A_PART * len(pieces) + 8 * (words + len(to_json(post.envelope.metadata)))
