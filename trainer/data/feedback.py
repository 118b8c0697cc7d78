"""Moderators' decisions as training data: the latest on each image and each of its captions."""

import hashlib
import json
import logging
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple, Self

from memetag.models.bank.entry import Entry, Rank, entry_key, image_of, rank
from memetag.models.bank.feedback import Feedback
from memetag.models.captions import Caption
from memetag.models.errors import BadPost, DataError
from memetag.models.images.files import find_images, read_image
from memetag.trainer.data.examples import Example, leave_out, slug
from memetag.trainer.data.tables import is_json_lines, read_lines

log = logging.getLogger(__name__)

_SNIFFED = 30  # lines
_Inline = dict[str, Callable[[], bytes]]  # what reads each image, by its sha256


class _Spool:
    """Inline images, in a file with no name: even a run that is killed leaves no copy behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the last example)
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def keep(self, data: bytes) -> Callable[[], bytes]:
        with self._lock:
            return partial(self._read, self._file.seek(0, os.SEEK_END), self._file.write(data))

    def _read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)


class _Decision(NamedTuple):
    rank: Rank | None  # None if the row has no time
    position: int  # among the rows of all the files
    example: Example

    def outranks(self, other: Self) -> bool:
        """As in the bank. Without both times, the order of the rows decides."""
        if self.rank and other.rank:
            return self.rank > other.rank
        return self.position > other.position


def is_feedback(path: Path) -> bool:
    """Told from a data set by its fields, since both are JSON Lines."""
    if not is_json_lines(path):
        return False
    for _, line in islice(read_lines(path), _SNIFFED):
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
) -> list[Example]:
    """The other examples, corrected and added to by the feedback."""
    latest, inline = _latest(files)
    images = {image_of(key) for key, example in latest.items() if example.image}
    examples, known, on_disk = [], set(), {}
    for example in others:
        sha256 = _sha256(example.image) if example.image else None
        if sha256 and sha256 in images:
            on_disk[sha256] = example.image
            key = entry_key(sha256, example.text)
            if not example.is_post and (ruling := latest.get(key)):
                # It keeps its split, so that a decision on a test image is not trained on.
                if example.harmful != ruling.harmful:
                    example = replace(example, harmful=ruling.harmful, tasks={}, scores={})
                example = replace(example, tasks={**example.tasks, **ruling.tasks})
                known.add(key)
        examples.append(example)

    beside = [folder for file in files if (folder := file.with_name("images")).is_dir()]
    on_disk |= find_by_sha256(images - on_disk.keys() - inline.keys(), [*folders, *beside])
    gone = []
    for key, example in latest.items():
        if key in known:
            continue
        if not example.image:
            examples.append(example)
        elif (sha256 := image_of(key)) in inline:
            examples.append(replace(example, inline=inline[sha256]))
        elif sha256 in on_disk:
            examples.append(replace(example, image=on_disk[sha256]))
        else:
            gone.append(f"{example.where}: the image {sha256} is gone")
    found = len(images & (on_disk.keys() | inline.keys()))
    if images and not found:
        raise DataError(
            f"None of the feedback's {len(images)} images is in it, or was found by its sha256: "
            "give their folder as --images."
        )
    log.info("Images in the feedback: %d found, %d gone.", found, len(images) - found)
    leave_out(gone)
    return examples


def _latest(files: Sequence[Path]) -> tuple[dict[str, Example], _Inline]:
    latest: dict[str, _Decision] = {}
    withdrawn: dict[str, _Decision] = {}
    inline: _Inline = {}
    spool, positions, now = _Spool(), count(), datetime.now(UTC)
    for file in files:
        good, bad = 0, []
        for number, line in read_lines(file):
            where = f"{file}:{number}"
            try:
                record = Feedback.parse(line.encode())
            except BadPost as error:
                bad.append(f"{where}: {error.message.rstrip('.')}")
                continue
            entry = record.entry(now)
            if isinstance(entry, Entry) and entry.overlay_sha256:
                bad.append(f"{where}: it has the hash of its overlay_text, and not the words")
                continue
            good += 1
            if record.image and record.key not in inline:
                inline[record.key] = spool.keep(record.image)
            dated = record.decided_at and record.decided_at <= now  # or else a clock was wrong
            ranked = rank(entry) if dated else None
            decision = _Decision(ranked, next(positions), _example(record, file, where))
            kind = latest if isinstance(entry, Entry) else withdrawn
            if entry.key not in kind or decision.outranks(kind[entry.key]):
                kind[entry.key] = decision
        leave_out(bad, of=(file, good + len(bad)))
    latest = {  # to withdraw the bare picture is to withdraw its captions too
        key: decision
        for key, decision in latest.items()
        if not any(withdrawn[k].outranks(decision) for k in withdrawn.keys() & {key, image_of(key)})
    }
    overruled = {  # captions that were allowed before their bare picture was blocked
        key
        for key, decision in latest.items()
        if not decision.example.harmful
        if (bare := latest.get(image_of(key))) and bare.example.harmful and bare.outranks(decision)
    }
    return {key: each.example for key, each in latest.items() if key not in overruled}, inline


def _example(record: Feedback, file: Path, where: str) -> Example:
    harmful = record.decision == "block"
    tasks = {slug(task): slug(label) for task, label in record.labels.items() if slug(label)}
    tasks.pop("harmful", None)  # the decision says that
    if not harmful:
        tasks.pop("target", None)  # left over from the verdict that the moderator overruled
    caption = Caption.of(record.text)
    typed = caption and caption.sha256_beside([]) == record.key  # a post with only a caption
    return Example(
        source="feedback",
        where=where,
        split=None,
        image=None if typed else file,
        text=record.overlay_text,
        caption=record.text if typed else None,
        harmful=harmful,
        tasks=tasks,
    )


def find_by_sha256(wanted: Collection[str], folders: Sequence[Path]) -> dict[str, Path]:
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
