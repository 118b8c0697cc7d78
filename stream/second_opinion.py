"""Second opinions in a worker. A post that waits for one takes nothing that other posts need."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cachetools import TTLCache
from pydantic_core import to_json

from memetag.models.assessment import Assessment
from memetag.models.judge import Judged
from memetag.models.opinion.adviser import Adviser, Asked
from memetag.models.opinion.doubts import Doubts, key_of
from memetag.models.opinion.opinions import Opinion, with_opinions
from memetag.models.post import Content, Source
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


class SecondOpinions:
    def __init__(self, settings: WorkerSettings, assessor: Assessor) -> None:
        self._doubts = Doubts(settings.second_opinion_share)
        timed = metrics.OPINION_REQUESTS.observe
        self._adviser = Adviser(
            settings, _InRedis(assessor.cache), assessor.inference.picture_to_send, on_request=timed
        )
        self._downloaded: TTLCache[tuple[Source, str | None], bytes] = TTLCache(
            _DOWNLOADED_BYTES, _DOWNLOADED_SECONDS, getsizeof=len
        )
        self._waits: set[asyncio.Future[None]] = set()
        self._waiting_bytes = 0
        metrics.OPINIONS_WAITING.set_function(lambda: len(self._waits))

    def keep(self, record: Record, content: Content) -> None:
        """A link's image, from when its slot is given back until the rest of its post is judged."""
        self._downloaded[record.source, content.sha256] = content.image

    async def stored(self, reposts: Mapping[str, Assessed]) -> dict[str, Opinion]:
        """The answers about these contents with no caption, in one round trip."""
        found = ((key, each.result) for key, each in reposts.items())
        keys = [key_of(key[:64], r.text) for key, r in found if isinstance(r, Assessment)]
        return await self._adviser.stored(keys)

    def ask_again(
        self, post: ParsedPost, parts: Sequence[Judged], stored: Mapping[str, Opinion]
    ) -> Asked:
        """As `ask`, for a repost with no links and no caption."""
        images = [piece.image if isinstance(piece, Content) else None for piece in post.parts]
        return self._adviser.begin_with(stored, self._doubts.questions(parts, None), images)

    async def ask(self, post: ParsedPost, parts: Sequence[Judged], caption: Judged | None) -> Asked:
        """It does not wait for the endpoint. Empty if the post is not in doubt."""
        names = [(post.record.source, each.part.sha256) for each in parts]
        downloaded = {name: self._downloaded.pop(name, None) for name in set(names)}
        images = [
            piece.image if isinstance(piece, Content) else downloaded[name]
            for piece, name in zip(post.parts, names, strict=True)
        ]
        return await self._adviser.begin(self._doubts.questions(parts, caption), images)

    async def wait(
        self,
        asked: Asked,
        post: ParsedPost,
        ticket: Ticket,
        parts: Sequence[Judged],
        caption: Judged | None,
    ) -> tuple[list[Judged], Judged | None]:
        """Until the answers or their deadline come, or a drain does. Give it a post `unloaded`."""
        size = _size(post, [*parts, caption] if caption else parts)
        fits = self._waiting_bytes + size <= WAITING_BYTES
        if fits and not ticket.ledger.closed and not is_done(asked):
            ticket.ledger.set_aside(ticket)
            self._waits.add(drain := asyncio.get_running_loop().create_future())
            self._waiting_bytes += size
            try:
                while not drain.done() and (left := [f for f in asked.values() if not f.done()]):
                    await asyncio.wait([drain, *left], return_when=asyncio.FIRST_COMPLETED)
            finally:
                self._waiting_bytes -= size
                self._waits.discard(drain)
        late = self._adviser.without_answer("interrupted" if fits else "busy")
        opinions = {at: each.result() if each.done() else late for at, each in asked.items()}
        return with_opinions(parts, caption, opinions)

    def interrupt(self) -> None:
        """A rebalance stops every post until those in hand are done."""
        while self._waits:
            self._waits.pop().set_result(None)


class _InRedis:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._connections = asyncio.Semaphore(_REDIS_CONNECTIONS)

    async def opinions(self, asker: str, keys: Sequence[str]) -> dict[str, Opinion]:
        names = {_name(asker, key): key for key in keys}
        async with self._connections:
            found = await self._cache.read(list(names), Opinion.model_validate_json)
        return {names[name]: opinion for name, opinion in found.items()}

    async def put_opinion(self, asker: str, key: str, opinion: Opinion) -> None:
        async with self._connections:
            await self._cache.write({_name(asker, key): opinion.model_dump_json().encode()})


def _name(asker: str, key: str) -> str:
    return f"memetag:opinions:{asker}:{key}"


def is_done(asked: Asked) -> bool:
    return all(each.done() for each in asked.values())


def answered(parts: Sequence[Judged], asked: Asked) -> list[Judged]:
    """For a repost whose opinions are done."""
    return with_opinions(parts, None, {at: each.result() for at, each in asked.items()})[0]


def unloaded(post: ParsedPost) -> ParsedPost:
    """All that a verdict needs of a post with no failure, which is none of its images."""
    record = replace(post.record, key=None, value=None, headers=post.record.trace)
    return post._replace(record=record, parts=())


def _size(post: ParsedPost, pieces: Sequence[Judged]) -> int:
    """An estimate from above. A character takes up to 4 bytes, and a text is held twice."""
    words = sum(len(each.found.text) for each in pieces)
    return _BYTES_FOR_A_PART * len(pieces) + 8 * (words + len(to_json(post.envelope.metadata)))
