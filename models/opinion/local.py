"""Second opinions for callers that have no event loop: `scan`, `Moderator` and `eval`."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from cachetools import LRUCache

from memetag.models.judge import Judged
from memetag.models.opinion.adviser import Adviser, picture_to_send
from memetag.models.opinion.doubts import Doubts
from memetag.models.opinion.endpoint import in_background
from memetag.models.opinion.opinions import Opinion, with_opinions
from memetag.models.settings import OpinionSettings
from memetag.models.verdict import Verdict

_REMEMBERED = 10_000  # answers
_HELD = 2_000  # verdicts behind one that waits
_shrinking = ThreadPoolExecutor(1, "memetag-pictures")  # one, to bound the memory


async def shrink(image: bytes) -> bytes | None:
    return await asyncio.wrap_future(_shrinking.submit(picture_to_send, image))


class InMemory:
    def __init__(self) -> None:
        self._answers: LRUCache[tuple[str, str], Opinion] = LRUCache(_REMEMBERED)

    async def opinions(self, asker: str, keys: Sequence[str]) -> dict[str, Opinion]:
        return {key: found for key in keys if (found := self._answers.get((asker, key)))}

    async def put_opinion(self, asker: str, key: str, opinion: Opinion) -> None:
        self._answers[asker, key] = opinion


class LocalOpinions:
    """Threads may share it."""

    def __init__(self, settings: OpinionSettings) -> None:
        self._doubts = Doubts(settings.second_opinion_share)
        self._adviser = Adviser(settings, InMemory(), shrink)

    def verdict(
        self,
        parts: Sequence[Judged],
        caption: Judged | None,
        images: Sequence[bytes | None],
        combine: Callable[[Sequence[Judged], Judged | None], Verdict],
    ) -> Verdict | Future[Verdict]:
        """It does not wait for the endpoint."""
        questions = self._doubts.questions(parts, caption)
        if not (begun := in_background(self._adviser.begin(questions, images)).result()):
            return combine(parts, caption)

        async def finish() -> Verdict:
            opinions = {at: await opinion for at, opinion in begun.items()}
            return combine(*with_opinions(parts, caption, opinions))

        return in_background(finish())


def in_order(verdicts: Iterable[Verdict | Future[Verdict]]) -> Iterator[Verdict]:
    """Later posts are judged while one waits for its opinion."""
    held: deque[Verdict | Future[Verdict]] = deque()
    for verdict in verdicts:
        held.append(verdict)
        while held and (isinstance(held[0], Verdict) or held[0].done() or len(held) > _HELD):
            yield _result(held.popleft())
    yield from map(_result, held)


def _result(verdict: Verdict | Future[Verdict]) -> Verdict:
    return verdict if isinstance(verdict, Verdict) else verdict.result()
