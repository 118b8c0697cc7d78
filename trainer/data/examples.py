"""An example: one labelled row of a data set, whatever its format was."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from memetag.models.errors import DataError

Split = Literal["train", "val", "test"]

_HARM = ("harmful", "hateful", "hate", "offensive", "offensiv", "toxic", "block")
_YES_NO = {"1": True, "1.0": True, "true": True, "yes": True, "y": True} | {
    "0": False,
    "0.0": False,
    "false": False,
    "no": False,
    "n": False,
}
HARM_WORDS = (
    dict.fromkeys([*_HARM, "somewhat_harmful", "very_harmful"], True)
    | dict.fromkeys(["harmless", "benign", "safe", "allow"], False)
    | {f"{no}{word}": False for word in _HARM for no in ("not_", "non_", "no_", "not", "non")}
)
MEME_WORDS = {
    f"{no}meme{s}": not no for no in ("", "not_", "non_", "not", "non") for s in ("", "s")
}
# Each category's harm label, and its labels for single scores.
CATEGORIES: dict[str, tuple[bool | None, dict[str, float]]] = {
    "none": (False, {"hate_speech": 0, "violence": 0, "harassment": 0}),
    "borderline": (None, {"hate_speech": 0.5, "violence": 0, "harassment": 0, "harmful": 0.5}),
    "hate": (True, {"hate_speech": 1}),
    "violence": (True, {"hate_speech": 0, "violence": 1}),
    "harassment": (True, {"hate_speech": 0, "violence": 0, "harassment": 1}),
}
_SPLITS: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}


@dataclass(frozen=True, kw_only=True)
class Example:
    source: str
    where: str  # the file and row, for messages
    split: Split | None
    image: Path | None = None
    inline: Callable[[], bytes] | None = None  # reads an image that came inside the file `image`
    text: str | None = field(default=None, repr=False)  # with an image, it replaces OCR
    harmful: bool | None = None
    # By a score's name, from 0 to 1. Absent is unknown; 0.5 is half a vote, and is not ranked.
    scores: Mapping[str, float] = field(default_factory=dict)
    meme: bool | None = None
    tasks: Mapping[str, str] = field(default_factory=dict)  # other labels, such as the target
    keywords: tuple[str, ...] = ()
    group: str | None = None  # `eval` reports how often each group's harmless rows are flagged

    @property
    def truth(self) -> bool | None:
        """The harm label to measure against: a non-meme that has none counts as harmless."""
        return False if self.harmful is None and self.meme is False else self.harmful


def slug(text: str) -> str:
    return re.sub(r"[\s_-]+", "_", text.strip().casefold())


def harm_in(label: str) -> bool | None:
    """None unless it is a harm label, alone or before HarMeme's target."""
    word = slug(label.partition(",")[0])
    return HARM_WORDS.get(word, _YES_NO.get(word))


def vote_in(label: str) -> float | None:
    """None unless it is a single score's label: a number from 0 to 1, or a yes or a no."""
    if re.fullmatch(r"0?[.,]\d+|1[.,]0+", label):
        return float(label.replace(",", "."))
    return None if (harm := harm_in(label)) is None else float(harm)


def yes_or_no(value: str, words: Mapping[str, bool]) -> bool:
    answer = words.get(slug(value), _YES_NO.get(slug(value)))
    if answer is None:
        raise DataError(f"unknown label {value!r}; write 1 or 0, or {next(iter(words))} or not_…")
    return answer


def split_named(value: str) -> Split:
    if slug(value) not in _SPLITS:
        raise DataError(f"unknown split {value!r}; write train, val or test")
    return _SPLITS[slug(value)]


def split_in(name: str) -> Split | None:
    """From a file's or a folder's name, such as Training_meme_dataset.csv or dev_seen.jsonl."""
    found = {_SPLITS[word] for word in re.findall(r"[a-z]+", name.casefold()) if word in _SPLITS}
    return found.pop() if len(found) == 1 else None
