"""Second opinions in stored verdicts, as model-labelled rows to train on."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from memetag.models.errors import BadPost, DataError
from memetag.models.policy import SECOND_OPINION
from memetag.models.verdict import Verdict
from memetag.trainer.data.examples import Example, leave_out
from memetag.trainer.data.feedback import find_by_sha256, is_feedback
from memetag.trainer.data.samples import content_of
from memetag.trainer.data.tables import is_json_lines, read_lines

SOURCE = "second opinions (model-labelled)"
SURE = 0.8  # an answer that gives neither side this chance teaches nothing

log = logging.getLogger(__name__)


def is_verdicts(path: Path) -> bool:
    """Verdicts that no moderator signed, as `scan` and `tail` print them."""
    if not is_json_lines(path):
        return False
    try:
        first = json.loads(next((line for _, line in read_lines(path)), ""))
    except (ValueError, RecursionError):
        return False
    unlabelled = isinstance(first, dict) and "verdict_id" in first and "label" not in first
    return unlabelled and not is_feedback(path)


def with_answers(
    others: Sequence[Example], files: Sequence[Path], folders: Sequence[Path]
) -> list[Example]:
    """The other examples, and a training row for each answered image that is not among them."""
    latest = {(sha256, row.text): row for file in files for sha256, row in _answers(file)}
    if not latest:
        raise DataError(
            f"{files[0]} holds verdicts with no moderator's decision and no sure second opinion: "
            "add `moderator` to those that were reviewed."
        )
    labelled = {_sha256(part) for e in others for part in (e.parts() if e.is_post else [e])}
    wanted = {sha256 for sha256, _ in latest} - labelled
    beside = [folder for file in files if (folder := file.with_name("images")).is_dir()]
    found = find_by_sha256(wanted, [*folders, *beside])
    if wanted and not found:
        raise DataError(
            f"None of the {len(wanted)} images with a second opinion was found by its sha256: "
            "give their folder as --images."
        )
    log.info("Images with only a second opinion: %d found, of %d.", len(found), len(wanted))
    new = [replace(row, image=found[key[0]]) for key, row in latest.items() if key[0] in found]
    return [*others, *new]


def _answers(file: Path) -> Iterator[tuple[str, Example]]:
    bad = []
    for number, line in read_lines(file):
        where = f"{file}:{number}"
        try:
            verdict = Verdict.model_validate_json(line)
        except ValidationError:
            bad.append(f"{where}: it is not a verdict")
            continue
        # With a caption, the answer is not about the picture by itself.
        for at, part in enumerate([] if verdict.caption else verdict.parts):
            if (chance := dict(part.scores).get(SECOND_OPINION)) is None:
                continue
            if max(chance, 1 - chance) >= SURE and part.sha256 and not part.overlay_sha256:
                row = Example(
                    source=SOURCE,
                    where=f"{where}, image {at}",
                    split="train",
                    text=part.overlay_text,
                    harmful=chance >= SURE,
                )
                yield part.sha256, row
    leave_out(bad)


def _sha256(example: Example) -> str | None:
    try:
        return content_of(example).sha256 if example.image else None
    except BadPost:  # it is reported when it is read for training
        return None
