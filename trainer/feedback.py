"""Moderators' decisions as training data: the latest for each image that can still be found."""

import hashlib
import json
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from memetag.models.errors import BadPost, DataError
from memetag.models.feedback import Feedback
from memetag.models.files import find_images, read_image
from memetag.trainer.examples import Example, slug
from memetag.trainer.spool import Spool, Spooled
from memetag.trainer.tables import is_json_lines, read_lines

log = logging.getLogger(__name__)

_SOURCE = "feedback"
_SNIFFED = 30  # lines


def is_feedback(path: Path) -> bool:
    """Told from a data set by its fields, since both are JSON Lines."""
    if not is_json_lines(path):
        return False
    for _, line in zip(range(_SNIFFED), read_lines(path), strict=False):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            continue  # its reader will report it
        if isinstance(record, dict) and "decision" in record:
            # Verdicts that nobody signed are the model's own decisions, such as a scan's output.
            signed = record.get("moderator") or record.get("decided_at")
            unsigned = "verdict_id" in record and not signed
            names_image = bool(record.keys() & {"sha256", "image_base64"})
            return names_image and not unsigned and "label" not in record
    return False


def with_feedback(
    others: Sequence[Example], files: Sequence[Path], folders: Sequence[Path]
) -> tuple[list[Example], list[str]]:
    """The other examples, corrected and added to by the feedback; and the rows left out."""
    latest, inline, problems = _latest(files)
    examples, known, on_disk = [], set(), {}
    for example in others:
        sha256 = _sha256(example.image) if example.image else None
        if sha256 in latest:
            on_disk[sha256] = example.image
        if sha256 in latest and example.text == latest[sha256].text:
            # It keeps its split, so that a decision on a test image does not leak it into training.
            ruling = latest[sha256]
            kept = example.tasks if example.harmful == ruling.harmful else {}
            example = replace(example, harmful=ruling.harmful, tasks={**kept, **ruling.tasks})
            known.add(sha256)
        examples.append(example)

    beside = [folder for file in files if (folder := file.with_name("images")).is_dir()]
    on_disk |= _find(latest.keys() - on_disk.keys() - inline.keys(), [*folders, *beside])
    gone = []
    for sha256, example in latest.items():
        if sha256 in known:
            continue
        if sha256 in inline:
            examples.append(replace(example, inline=inline[sha256]))
        elif sha256 in on_disk:
            examples.append(replace(example, image=on_disk[sha256]))
        else:
            gone.append(f"{example.where}: the image {sha256} is gone")
    if len(gone) == len(latest):
        raise DataError(
            f"None of the feedback's {len(gone)} images is in it, or was found by its sha256: "
            "give their folder as --images."
        )
    log.info("Images in the feedback: %d found, %d gone.", len(latest) - len(gone), len(gone))
    return examples, problems + gone


def _latest(files: Sequence[Path]) -> tuple[dict[str, Example], dict[str, Spooled], list[str]]:
    latest: dict[str, tuple[datetime | None, Example]] = {}
    inline: dict[str, Spooled] = {}
    spool = Spool()
    problems, now = [], datetime.now(UTC)
    for file in files:
        good, bad = 0, []
        for where, record in _records(file):
            if isinstance(record, BadPost):
                bad.append(f"{where}: {record.message.rstrip('.')}")
                continue
            good += 1
            key = record.key
            if record.image and key not in inline:
                inline[key] = spool.keep(record.image)
            held = latest[key][0] if key in latest else None
            # Without both times, the order of the lines decides. A time to come is a wrong clock's.
            when = record.decided_at if record.decided_at and record.decided_at <= now else None
            blocks = record.decision == "block"  # which wins at one moment, as in the bank
            if not (held and when and (held, latest[key][1].harmful) > (when, blocks)):
                latest[key] = when, _example(record, file, where)
        if len(bad) > good:
            raise DataError(f"Most rows of {file} cannot be used, such as {bad[0]}.")
        problems += bad
    return {key: example for key, (_, example) in latest.items()}, inline, problems


def _records(file: Path) -> Iterator[tuple[str, Feedback | BadPost]]:
    for number, line in enumerate(read_lines(file), 1):
        if line.strip():
            try:
                yield f"{file}:{number}", Feedback.parse(line.encode())
            except BadPost as error:
                yield f"{file}:{number}", error


def _example(record: Feedback, file: Path, where: str) -> Example:
    harmful = record.decision == "block"
    tasks = {slug(task): slug(label) for task, label in record.labels.items() if slug(label)}
    tasks.pop("harmful", None)  # the decision says that
    if not harmful:
        tasks.pop("target", None)  # left over from the verdict that the moderator overruled
    return Example(
        source=_SOURCE,
        where=where,
        split=None,
        image=file,
        text=record.overlay_text,
        harmful=harmful,
        tasks=tasks,
    )


def _find(wanted: Collection[str], folders: Sequence[Path]) -> dict[str, Path]:
    """Files that are named by their hash are read first, which may spare reading the rest."""
    found: dict[str, Path] = {}
    for file in sorted(find_images(folders), key=lambda file: file.stem.lower() not in wanted):
        if len(found) == len(wanted):
            break
        if (sha256 := _sha256(file)) and sha256 in wanted:
            found.setdefault(sha256, file)
    return found


def _sha256(file: Path) -> str | None:
    try:
        return hashlib.sha256(read_image(file)).hexdigest()
    except BadPost as error:
        log.warning("%s is not compared with the feedback: %s", file, error)
        return None
