"""Which of MemeTAG's keywords a verdict shows."""

import math
import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice

from memetag.models.bundles.manifest import Frozen

MOST_TAGS = 5
_STEM = 5  # letters that two forms of a word share, as in "politics" and "politician"


class TagRule(Frozen):
    """How near the reconstruction must be for a tag to be likely. None is never."""

    unsaid: float | None  # None for names, and for all that could be a guess at who someone is
    said: float | None  # if the picture's words include the tag
    synonyms: int = 0  # tags that mean the same share this number

    @property
    def least(self) -> float:
        """A tag that is less near is not shown, whatever the words are."""
        return min((x for x in (self.unsaid, self.said) if x is not None), default=math.inf)


def shown(candidates: Iterable[tuple[str, TagRule, float]], text: str) -> tuple[str, ...]:
    """From the tags with their nearness, nearest first: the likely ones, each about a new thing."""
    return tuple(islice(_distinct(candidates, words_of(text)), MOST_TAGS))


def words_of(text: str) -> str:
    """In a form in which `tag in text` holds only for whole words."""
    return " {} ".format(" ".join(re.findall(r"\w+", text.casefold())))


_words_of_tag = cache(words_of)


def _distinct(candidates: Iterable[tuple[str, TagRule, float]], words: str) -> Iterator[str]:
    used: set[str | int] = set()
    for tag, rule, nearness in candidates:
        floor = rule.said if (phrase := _words_of_tag(tag)) in words else rule.unsaid
        if floor is not None and nearness >= floor:
            stems = (word[:_STEM].removesuffix("s") for word in phrase.split())
            about: set[str | int] = {rule.synonyms, *stems}
            if not about & used:
                used |= about
                yield tag
