"""An example: one labelled row of a data set, whatever its format was."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from memetag.models.errors import DataError

log = logging.getLogger(__name__)

Split = Literal["train", "val", "test"]

_PROBLEMS_SHOWN = 20
_HARM = ("harmful", "hateful", "hate", "offensive", "offensiv", "toxic", "block")
_YES_NO = dict.fromkeys(["1", "1.0", "true", "yes", "y"], True)
_YES_NO |= dict.fromkeys(["0", "0.0", "false", "no", "n"], False)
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
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


@dataclass(frozen=True, kw_only=True)
class Example:
    source: str
    where: str  # the file and row, for messages
    split: Split | None
    image: Path | None = None
    inline: Callable[[], bytes] | None = None  # reads an image that came inside the file `image`
    text: str | None = field(default=None, repr=False)  # with an image, it replaces OCR
    # A whole post may have more images, each with its overlay text, and a caption.
    more_images: tuple[tuple[Path, str | None], ...] = field(default=(), repr=False)
    caption: str | None = field(default=None, repr=False)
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

    @property
    def is_post(self) -> bool:
        """Whether its labels are for more than one picture's words."""
        return bool(self.more_images or self.caption)

    def parts(self) -> list[Self]:
        """A row for each image of a post, with the post's labels."""
        images = [(self.image, self.text), *self.more_images] if self.image else []
        return [
            replace(
                self,
                where=f"{self.where}, image {n}",
                image=image,
                text=text,
                more_images=(),
                caption=None,
            )
            for n, (image, text) in enumerate(images)
        ]

    def caption_row(self) -> Self:
        return replace(
            self,
            where=f"{self.where}, caption",
            image=None,
            text=self.caption,
            more_images=(),
            caption=None,
            meme=None,
        )


def leave_out(problems: Sequence[str], of: tuple[Path, int] | None = None) -> None:
    """Report rows that cannot be used. `of` a file and its count of rows, refuse it if most are."""
    if of and len(problems) > of[1] / 2:
        raise DataError(f"Most rows of {of[0]} cannot be used, such as {problems[0]}.")
    for problem in problems[:_PROBLEMS_SHOWN]:
        log.warning("Left out %s.", problem)
    if len(problems) > _PROBLEMS_SHOWN:
        log.warning("Left out %d more rows.", len(problems) - _PROBLEMS_SHOWN)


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


def labels_in(harm: str, row: Mapping[str, str]) -> tuple[bool | None, dict[str, float]]:
    """The harm label, and those of single scores. A score's own column wins over a category."""
    scores = {}
    for name in (name for name in row if name.startswith("score_")):
        if (vote := vote_in(row[name])) is None:
            raise DataError(f"unknown label {row[name]!r} for a score; write from 0 to 1")
        scores[name.removeprefix("score_")] = vote
    if harm:
        harmful, implied = CATEGORIES.get(slug(harm)) or (yes_or_no(harm, HARM_WORDS), {})
        return harmful, implied | scores
    return {1.0: True, 0.0: False}.get(max(scores.values(), default=0.5)), scores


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
