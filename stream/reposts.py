"""Posts whose images all have stored scores. What they have in common is worked out once."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from memetag.models.errors import BadPost
from memetag.models.judge import Combined, Judged
from memetag.models.opinion.opinions import Opinion, with_opinions
from memetag.stream.bank.replica import Replica
from memetag.stream.cases.publisher import Decided
from memetag.stream.inference.inference import Inference
from memetag.stream.kafka.ledger import Ticket
from memetag.stream.parts import Examined, judged_part
from memetag.stream.second_opinion import Answers
from memetag.stream.wire.parser import ParsedPost

_REMEMBERED = 1024  # images, and posts


class Repost(NamedTuple):
    post: ParsedPost
    ticket: Ticket
    parts: tuple[Judged, ...]
    answers: Answers | None  # if it sought a second opinion
    position: int  # the bank's, when the post was matched


class Reposts:
    def __init__(
        self, inference: Inference, replica: Replica, holds: Callable[[bool], bool]
    ) -> None:
        self._inference, self._replica, self._holds = inference, replica, holds
        self._parts: dict[tuple[str, str | None], Judged] = {}  # by sha256 and overlay
        self._bank_version = replica.bank.version
        self._combined = lru_cache(_REMEMBERED)(_combined)

    def parts(self, images: Sequence[Examined | None]) -> tuple[Judged, ...]:
        """Empty if an image needs the models, or has something to add to the bank."""
        bank, bundle, parts = self._replica.bank, self._inference.current, []
        if bank.version != self._bank_version or len(self._parts) > _REMEMBERED:
            self._parts, self._bank_version = {}, bank.version
            self._combined.cache_clear()
        for image in images:
            if not (image and image.sha256):
                return ()
            known, key = image.assessed, (image.sha256, image.overlay_text)
            if not known.cached or known.bundle is not bundle or isinstance(known.result, BadPost):
                return ()
            part = self._parts.get(key)
            if not (part and part.result is known.result and part.judge is bundle.judge):
                if self._replica.completions(image.sha256, known.result):
                    return ()
                part = judged_part(known, image.sha256, image.overlay_text, bank)
                self._parts[key] = part
            parts.append(part)
        return tuple(parts)

    def decided(self, repost: Repost) -> Decided:
        """Call it once, when the answers are done."""
        post, _, found, answers, position = repost
        opinions = tuple(answers.result().items()) if answers else ()
        parts, combined = self._combined(found, opinions, post.unexamined)
        return Decided(combined.for_post(post.envelope, self._holds), post, parts, None, position)


def _combined(
    found: Sequence[Judged], opinions: Sequence[tuple[int, Opinion]], unexamined: Sequence[str]
) -> tuple[list[Judged], Combined]:
    parts, _ = with_opinions(found, None, dict(opinions))
    return parts, parts[0].judge.combined(parts, None, unexamined)
