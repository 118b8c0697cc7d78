"""Ten keywords for each training image. Those that a model gives are model-labelled."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from memetag.models.encoder import Encoder
from memetag.models.errors import DataError
from memetag.trainer.describers import describer
from memetag.trainer.samples import Sample, Sampler, content_of, shrunk
from memetag.trainer.settings import TrainSettings

KEYWORDS = 10
PADDING = "null"

_VOCABULARY = Path(__file__).with_name("vocabulary.txt")
# Words with which a vision-language model talks about any picture.
_FILLER = ENGLISH_STOP_WORDS | {
    *("image", "picture", "photo", "meme", "text", "keywords", "background", "foreground"),
    *("shows", "features", "depicts", "appears", "reads", "says", "written", "left", "right"),
}


@dataclass(frozen=True, kw_only=True)
class Keywords:
    rows: list[list[str]]
    origin: str


def keywords_for(
    samples: Sequence[Sample], encoder: Encoder, settings: TrainSettings, sampler: Sampler
) -> Keywords:
    rows: Sequence[Sequence[str]]
    if settings.keywords == "clip":
        rows = _nearest(samples, encoder, _read_vocabulary(settings.vocabulary or _VOCABULARY))
        origin = "CLIP against a vocabulary (model-labelled)"
    elif settings.keywords == "column":
        rows = [sample.example.keywords for sample in samples]
        origin = "the data's keywords column"
    else:
        rows = [keywords_in(answer) for answer in _descriptions(samples, settings, sampler)]
        origin = f"{settings.vlm} (model-labelled)"
    if not any(rows):
        raise DataError(f"No keywords came from {origin}: check it, or use --keywords clip.")
    return Keywords(rows=[exactly_ten(row) for row in rows], origin=origin)


def exactly_ten(words: Iterable[str]) -> list[str]:
    distinct = dict.fromkeys(word.casefold() for word in words)
    return [*distinct, *[PADDING] * KEYWORDS][:KEYWORDS]


def keywords_in(answer: str) -> list[str]:
    """A large model gives a list. A small one describes the picture, whatever it is asked."""
    items = [item.strip(" *-.\"'") for item in re.split(r"[,;\n]|\d+[.)] ", answer.split(":")[-1])]
    items = [item for item in items if item]
    if len(items) >= 3 and all(len(item.split()) <= 3 for item in items):
        return items
    return [word for word in re.findall(r"[^\W\d_]{3,}", answer.casefold()) if word not in _FILLER]


def embed_words(words: Sequence[str], encoder: Encoder) -> NDArray[np.float32]:
    return np.stack([_embed(word, encoder) for word in words], dtype=np.float32)


@lru_cache(maxsize=20_000)
def _embed(word: str, encoder: Encoder) -> NDArray[np.float16]:
    vector: NDArray[np.float16] = encoder.text(word)[0]
    return vector


def _read_vocabulary(file: Path) -> list[str]:
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(f"Cannot read the vocabulary {file} as UTF-8 text: {error}.") from error
    words = list(dict.fromkeys(filter(None, map(str.strip, lines))))
    if len(words) < KEYWORDS:
        raise DataError(f"{file} has fewer than {KEYWORDS} keywords: put one on each line.")
    return words


def _nearest(samples: Sequence[Sample], encoder: Encoder, words: list[str]) -> list[list[str]]:
    images = np.stack([sample.embedding(encoder).image for sample in samples], dtype=np.float32)
    # Without the centring, a few words that are near every meme would be everyone's keywords.
    similarity = (images - images.mean(axis=0)) @ embed_words(words, encoder).T
    return [[words[i] for i in row[:KEYWORDS]] for row in np.argsort(-similarity, axis=1)]


def _descriptions(
    samples: Sequence[Sample], settings: TrainSettings, sampler: Sampler
) -> list[str]:
    describe = None
    answers = []
    with sampler.progress("Keywords", len(samples)) as advance:
        for sample in samples:
            answer = sampler.store.description(sample.sha256, settings.vlm)
            if answer is None:
                describe = describe or describer(settings)
                answer = describe(shrunk(content_of(sample.example), 512))
                sampler.store.keep_description(sample.sha256, settings.vlm, answer)
            answers.append(answer)
            advance()
    return answers
