"""Whether two readings are of the same caption."""

from typing import Literal
from unicodedata import normalize

from rapidfuzz.distance import Levenshtein

Agreement = Literal["same", "unsure", "different"]


def agreement(first: str, second: str) -> Agreement:
    a, b = ("".join(filter(str.isalnum, normalize("NFKC", t).casefold())) for t in (first, second))
    if a == b:
        return "same"
    return "unsure" if Levenshtein.normalized_similarity(a, b) >= 0.9 else "different"
