"""Ten keywords for each training image. Those that a model gives are model-labelled."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from memetag.models.budget import Budget
from memetag.models.encoders.clip import Clip
from memetag.models.errors import DataError
from memetag.models.tables import text_lines
from memetag.trainer.data.samples import Sample, Sampler, content_of, shrunk
from memetag.trainer.fit.describers import describer
from memetag.trainer.settings import TrainSettings

log = logging.getLogger(__name__)

KEYWORDS = 10
PADDING = "null"

_VOCABULARY = Path(__file__).with_name("vocabulary.txt")
# Words with which a vision-language model talks about any picture.
_FILLER = ENGLISH_STOP_WORDS | {
    *("image", "picture", "photo", "meme", "text", "keywords", "background", "foreground"),
    *("shows", "features", "depicts", "appears", "reads", "says", "written", "left", "right"),
}
# A model that declines speaks of itself. One that describes does so only in quoting the meme.
_QUOTED = re.compile(r'"[^"]*"|“[^”]*”')
_REFUSAL = re.compile(
    r"\bi(['\u2019]m| am) (\w+ )?(sorry|unable|afraid|not (able|allowed|comfortable|going))\b"
    r"|\bi (can['\u2019]?t|can ?not|won['\u2019]t|will not|apologi[sz]e|refuse|must decline)\b"
    r"|\bi (do not|don['\u2019]t) feel comfortable|\bas an ai\b"
    r"|^\W*(sorry\W+(but |i )|unable to |cannot )"
    r"|\b(against|violates?) (\w+ ){1,3}(guidelines|polic)",
    re.IGNORECASE,
)


@dataclass(frozen=True, kw_only=True)
class Keywords:
    rows: list[list[str]]
    origin: str


def keywords_for(
    samples: Sequence[Sample], encoder: Clip, settings: TrainSettings, sampler: Sampler
) -> Keywords:
    def from_clip() -> list[list[str]]:
        return _nearest(samples, encoder, _read_vocabulary(settings.vocabulary or _VOCABULARY))

    rows: Sequence[Sequence[str]]
    if settings.keywords == "clip":
        rows = from_clip()
        origin = "CLIP against a vocabulary (model-labelled)"
    elif settings.keywords == "column":
        rows = [sample.example.keywords for sample in samples]
        origin = "the data's keywords column"
    else:
        rows = _described(samples, settings, sampler)
        origin = f"{settings.vlm} (model-labelled)"
        if any(rows) and (refused := sum(not row for row in rows)):
            # It is the harmful memes that are refused, so empty keywords would give the label away.
            log.warning(
                "%s gave no keywords for %d images: CLIP's are used.", settings.vlm, refused
            )
            rows = [row or nearest for row, nearest in zip(rows, from_clip(), strict=True)]
            origin = f"{settings.vlm}, and CLIP for {refused} of {len(rows)} (model-labelled)"
    if not any(rows):
        raise DataError(f"No keywords came from {origin}: check it, or use --keywords clip.")
    return Keywords(rows=[exactly_ten(row) for row in rows], origin=origin)


def exactly_ten(words: Iterable[str]) -> list[str]:
    distinct = dict.fromkeys(word.casefold() for word in words)
    return [*distinct, *[PADDING] * KEYWORDS][:KEYWORDS]


def keywords_in(answer: str) -> list[str]:
    """A large model gives a list. A small one describes the picture, whatever it is asked.

    A refusal has no keywords, unless it declines only a part and goes on to give them.
    """
    if _REFUSAL.search(_QUOTED.sub("", answer) or answer):
        _, *offered = re.split(r"keywords[^:.]*:", answer, maxsplit=1, flags=re.IGNORECASE)
        return keywords_in(offered[0]) if offered else []
    items = [item.strip(" *-.\"'") for item in re.split(r"[,;\n]|\d+[.)] ", answer.split(":")[-1])]
    items = [item for item in items if item]
    if len(items) >= 3 and all(len(item.split()) <= 3 for item in items):
        return items
    return [word for word in re.findall(r"[^\W\d_]{3,}", answer.casefold()) if word not in _FILLER]


def embed_words(words: Sequence[str], encoder: Clip) -> NDArray[np.float32]:
    return np.stack([_embed(word, encoder) for word in words], dtype=np.float32)


@lru_cache(maxsize=20_000)
def _embed(word: str, encoder: Clip) -> NDArray[np.float16]:
    vector: NDArray[np.float16] = encoder.text([word], Budget())[0][0]
    return vector


def _read_vocabulary(file: Path) -> list[str]:
    words = list(dict.fromkeys(filter(None, map(str.strip, text_lines(file)))))
    if len(words) < KEYWORDS:
        raise DataError(f"{file} has fewer than {KEYWORDS} keywords: put one on each line.")
    return words


def _nearest(samples: Sequence[Sample], encoder: Clip, words: list[str]) -> list[list[str]]:
    name = encoder.picture.fingerprint
    images = np.stack([sample.frame.vectors[name][0] for sample in samples], dtype=np.float32)
    # Without the centring, a few words that are near every meme would be everyone's keywords.
    similarity = (images - images.mean(axis=0)) @ embed_words(words, encoder).T
    return [[words[i] for i in row[:KEYWORDS]] for row in np.argsort(-similarity, axis=1)]


def _described(
    samples: Sequence[Sample], settings: TrainSettings, sampler: Sampler
) -> list[list[str]]:
    """Only answers that have keywords count as stored, so a refused image is asked about again."""
    describe = None
    rows = []
    with sampler.progress("Keywords", len(samples)) as advance:
        for sample in samples:
            words = keywords_in(sampler.store.description(sample.sha256, settings.vlm) or "")
            if not words:
                describe = describe or describer(settings)
                answer = describe(shrunk(content_of(sample.example), 512))
                if words := keywords_in(answer):
                    sampler.store.keep_description(sample.sha256, settings.vlm, answer)
            rows.append(words)
            advance()
    return rows
