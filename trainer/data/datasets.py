"""Data sets as they are distributed, and users' own, as examples."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from memetag.models.assessment import NO_CLASS
from memetag.models.errors import DataError
from memetag.models.images.files import find_images
from memetag.models.post import MAX_PARTS
from memetag.models.tables import is_workbook, suffix
from memetag.trainer.data.examples import (
    HARM_WORDS,
    MEME_WORDS,
    Example,
    Split,
    labels_in,
    leave_out,
    slug,
    split_in,
    split_named,
    yes_or_no,
)
from memetag.trainer.data.feedback import is_feedback, with_feedback
from memetag.trainer.data.opinions import is_verdicts, with_answers
from memetag.trainer.data.tables import Row, is_label, is_labelled_workbook, is_table, read_table

log = logging.getLogger(__name__)

_IMAGE_FOLDERS = ("", "images", "img", "Images", "Labelled Images")
_IMAGE_FILE = re.compile(r"\.(png|jpe?g|gif|webp|avif|heic|jxl|bmp|tiff?)$", re.IGNORECASE)
_TASKS = ("target", "stance", "humour")
_ABSENT = {"na", "n/a", "nan", "null"}
_PRIDEMM = {
    "target": ["undirected", "individual", "community", "organization"],
    "stance": ["neutral", "support", "oppose"],
    "humour": ["no", "yes"],
}


def read_datasets(paths: Sequence[Path], images: Sequence[Path] = ()) -> list[Example]:
    """Rows that cannot be used are reported and left out; a data set of mostly those is refused.

    `images` are the folders in which to find the images that feedback names by their sha256.
    """
    examples = []
    feedback: list[Path] = []
    answers: list[Path] = []
    for path in paths:
        tables = _tables(path)
        if tables == [path] and is_verdicts(path):  # in a folder, they may be there by chance
            answers.append(path)
            continue
        decisions = list(filter(is_feedback, tables))
        feedback += decisions
        if tables and tables == decisions:
            continue
        if tables:
            found = [row for table in tables if table not in decisions for row in _table(table)]
        else:
            found = list(_class_folders(path, path.resolve().name, None))
        usable = [example for example in found if isinstance(example, Example)]
        problems = [str(problem) for problem in found if isinstance(problem, DataError)]
        leave_out(problems, of=(path, len(found)))
        if not usable:
            raise DataError(
                f"{path} has no labelled rows: give a CSV or JSON Lines file, a folder of them, "
                "or a folder with `harmful` and `harmless` folders of images."
            )
        examples += usable
    # Hateful Memes lists some images in both of its dev files.
    examples = list(
        {
            repr((replace(e, where=""), e.text, e.more_images, e.caption)): e for e in examples
        }.values()
    )
    examples = with_feedback(examples, feedback, images) if feedback else examples
    return with_answers(examples, answers, images) if answers else examples


def read_split(paths: Sequence[Path], split: str, images: Sequence[Path]) -> list[Example]:
    """The rows of one split, or of "all", and those that have none."""
    examples = [e for e in read_datasets(paths, images) if split in (e.split or split, "all")]
    if not examples:
        raise DataError(f"The data has no {split} rows: set --split.")
    return examples


def _tables(path: Path) -> list[Path]:
    if not path.exists():
        raise DataError(f"{path} does not exist: give a data set's folder or file.")
    if path.is_dir():
        tables = list(filter(is_table, _entries(path)))
        # A workbook beside its own export would count twice.
        exported = {Path(table.name.removesuffix(".gz")).stem for table in tables}
        others = (file for file in _entries(path) if file.stem not in exported)
        return tables + list(filter(is_labelled_workbook, others))
    if not (is_table(path) or is_workbook(path) or suffix(path) == ".txt"):  # Excel's TSV is .txt
        raise DataError(f"{path} is not a .csv, .tsv, .xlsx or .jsonl file: save it as one.")
    return [path]


def _entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "~$")))


def _class_folders(root: Path, source: str, split: Split | None) -> Iterator[Example | DataError]:
    for folder in filter(Path.is_dir, _entries(root)):
        name = slug(folder.name)
        if name in HARM_WORDS or name in MEME_WORDS:
            labelled = partial(Example, harmful=HARM_WORDS.get(name), meme=MEME_WORDS.get(name))
            for image in find_images([folder]):
                yield labelled(source=source, where=str(image), split=split, image=image)
        elif split is None and split_in(name):
            yield from _class_folders(folder, source, split_in(name))
        else:
            yield DataError(f"{folder}: unknown class; name it harmful, harmless, meme or not_meme")


def _table(path: Path) -> Iterator[Example | DataError]:
    rows = list(read_table(path))
    good = [row for _, row in rows if isinstance(row, dict)]
    listed = (name for row in good for name, _ in _listed(path, row.get("images", "")))
    # Without its images, a post's label would be taken for its caption's.
    captioned = any("caption" in row for row in good)
    of_posts = any(_locate(path.parent, n) or (captioned and _names_an_image(n)) for n in listed)
    named = of_posts or any("image" in row for row in good)
    if not named and (column := _image_column(path, good)):
        for cells in good:
            if column in cells:
                cells["image"] = cells.pop(column)
    pridemm = any(row.keys() >= {"image", "stance", "humour", "split"} for row in good)
    if pridemm and not any(_locate(path.parent, row.get("image", "")) for row in good):
        log.warning("%s has no images beside it: its text is used alone.", path)
        for cells in good:
            cells.pop("image", None)
    if good and not any(is_label(name) for row in good for name in row):
        log.warning("%s has no `label` column, and is left out.", path)
        return
    with_images = of_posts or any("image" in row for row in good)
    for cells in good:
        if not of_posts:
            cells.pop("images", None)  # such as their number
        if not with_images and (caption := cells.pop("caption", None)):
            cells.setdefault("text", caption)
    for number, row in rows:
        try:
            if isinstance(row, DataError):
                raise row
            if with_images and not row.keys() & {"image", "images", "caption"}:
                raise DataError("no image is named")
            if with_images:
                row.pop("text", None)  # the words of the picture, which OCR reads
            yield _example(path, number, _decoded(row) if pridemm else row)
        except DataError as problem:
            yield DataError(f"{path}:{number}: {problem}")


def _image_column(path: Path, rows: Sequence[Row]) -> str | None:
    """The column that names the images, under a heading that is not a known one."""
    counts = Counter(name for row in rows for name in row if _names_an_image(row[name]))
    named = [name for name, count in counts.items() if count >= len(rows) / 2]
    if "name" in named:  # PrideMM's column
        return "name"
    found = [n for n in named if any(_locate(path.parent, row.get(n, "")) for row in rows)]
    if len(found) > 1:
        columns = " and ".join(f"`{name}`" for name in found)
        raise DataError(f"{path} names images in {columns}: rename the one that is meant `image`.")
    if named and not found:
        raise DataError(
            f"{path} names images in `{named[0]}`, and none of them is beside it: "
            "put them there or, to use the text alone, remove that column."
        )
    return found[0] if found else None


def _names_an_image(cell: str) -> bool:
    """A link is not a file, and a text data set may well keep one."""
    return bool(_IMAGE_FILE.search(cell)) and "://" not in cell


def _decoded(row: Row) -> Row:
    """PrideMM numbers its classes."""
    for task, classes in _PRIDEMM.items():
        codes = {f"{i}{end}": name for i, name in enumerate(classes) for end in ("", ".0")}
        if row.get(task) in codes:
            row[task] = codes[row[task]]
    return row


def _example(path: Path, number: int, row: Row) -> Example:
    images = _images(path, row)
    image, text = images[0] if images else (None, row.get("text"))
    if not (image or text or "caption" in row):
        raise DataError("no image and no text")
    given = {name: value for name, value in row.items() if slug(value) not in _ABSENT}
    tasks = {
        name.removeprefix("label_"): slug(value)
        for name, value in given.items()
        if (name in _TASKS or name.startswith("label_")) and name != "label_harmful"
    }
    harm, _, target = given.get("harmful", "").partition(",")  # HarMeme's [harm level, target]
    if target.strip() and slug(harm) in HARM_WORDS:
        tasks["target"] = slug(target)
    else:
        harm = given.get("harmful", "")
    harmful, scores = labels_in(harm, given)
    if image and harmful and scores.get("hate_speech") == 0:
        tasks.setdefault("group", NO_CLASS)
    elif image and "group" in given and scores.get("hate_speech"):
        tasks.setdefault("group", slug(given["group"]))
    meme = yes_or_no(row["meme"], MEME_WORDS) if "meme" in row else None
    if harmful is None and meme is None and not (tasks or scores):
        raise DataError("no label")
    return Example(
        source=row.get("source") or _source(path),
        where=f"{path}:{number}",
        split=split_named(row["split"]) if "split" in row else split_in(path.name),
        image=image,
        text=text,
        more_images=tuple(images[1:]),
        caption=row.get("caption"),
        harmful=harmful,
        scores=scores,
        meme=meme,
        tasks=tasks,
        keywords=tuple(filter(None, map(str.strip, row.get("keywords", "").split(",")))),
        group=row.get("group"),
    )


def _images(path: Path, row: Row) -> list[tuple[Path, str | None]]:
    """Each with its overlay text."""
    named = [(row["image"], row.get("overlay_text"))] if "image" in row else []
    if len(named := named + _listed(path, row.get("images", ""))) > MAX_PARTS:
        raise DataError(f"over {MAX_PARTS} images")
    images = []
    for name, overlay_text in named:
        if not (image := _locate(path.parent, name)):
            raise DataError(f"the image {name!r} is missing")
        images.append((image, overlay_text))
    if len(images) == 1 and "overlay_text" in row:
        return [(images[0][0], row["overlay_text"])]
    return images


def _listed(path: Path, cell: str) -> list[tuple[str, str | None]]:
    """An `images` cell: a JSON list of names or of {image, overlay_text}, or names with marks."""
    try:
        items = json.loads(cell)
    except (ValueError, RecursionError):
        items = None
    if not isinstance(items, list):
        names = [cell] if _locate(path.parent, cell) else re.split(r"[,;|\n]", cell.strip("[]"))
        items = filter(None, (name.strip(" \r'\"") for name in names))
    objects = (item if isinstance(item, dict) else {"image": item} for item in items)
    return [(str(o.get("image")), str(o.get("overlay_text") or "") or None) for o in objects]


def _source(path: Path) -> str:
    """A file for one split belongs to its folder's data set."""
    return path.resolve().parent.name if split_in(path.name) else slug(path.name.split(".")[0])


def _locate(folder: Path, name: str) -> Path | None:
    candidates = (folder / inner / name.replace("\\", "/") for inner in _IMAGE_FOLDERS)
    return next(filter(os.path.isfile, candidates), None)
