"""`memetag bank`: moderators' decisions, from the command line."""

import base64
import getpass
import hashlib
import json
import os
from contextlib import aclosing
from pathlib import Path
from typing import Annotated

import typer

from memetag.cli.options import with_settings
from memetag.cli.output import printable, stderr
from memetag.models.bank.entry import KEY, PDQ_KEY, Ruling, entry_key, image_of
from memetag.models.bank.feedback import Feedback
from memetag.models.bank.lists import PdqList, read_pdq_list
from memetag.models.errors import BadPost, SetupError
from memetag.models.images.files import find_images, path_id, read_image
from memetag.stream.bank import commands
from memetag.stream.kafka.clients import run
from memetag.stream.settings import KafkaSettings

_TIME = "%Y-%m-%dT%H:%M:%SZ"
_ROW = "{:<68}  {:<8}  {:<6}  {:<20}  {}"
_HISTORY_ROW = "{:<20}  {:<8}  {:<16}  {:<8}  {}"

ListFlag = Annotated[
    Path | None, typer.Option(metavar="FILE", help="PDQ hashes: one a line, or a CSV file.")
]
OverlayFlag = Annotated[
    str | None,
    typer.Option(metavar="TEXT", help="The post's own, if it had one. Other captions are left."),
]
ReasonFlag = Annotated[str | None, typer.Option(metavar="TEXT", help="Why, for the history.")]

bank = typer.Typer()


@bank.command("add")
@with_settings
def add(
    decision: Ruling,
    images: Annotated[
        list[str] | None, typer.Argument(help="Files, folders, or the sha256 from verdicts.")
    ] = None,
    *,
    pdq_list: ListFlag = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="TASK=CLASS", help="May be repeated.")
    ] = None,
    moderator: Annotated[str | None, typer.Option(metavar="NAME", help="Who decided.")] = None,
    reason: ReasonFlag = None,
    overlay_text: OverlayFlag = None,
    settings: KafkaSettings,
) -> None:
    """Allow or block images on every worker, and print each one's entry."""
    if pdq_list and decision == "allow":
        raise SetupError("A PDQ list can only be blocked: allow covers the same bytes only.")
    if pdq_list and reason:
        raise SetupError("A PDQ list keeps no --reason: name its source with --moderator.")
    fields = {
        "decision": decision,
        "labels": _labels(label or []),
        "moderator": moderator,
        "reason": reason,
        "overlay_text": overlay_text,
    }
    # All is checked before anything is sent, so that a typo changes nothing.
    checked = _feedback(fields | {"sha256": "0" * 64})
    given = _images(images or [], needed=not pdq_list)
    if any(isinstance(image, str) and image.startswith(PDQ_KEY) for image in given):
        raise SetupError("Give PDQ hashes in a file, with --pdq-list.")
    keys = _keys(given, overlay_text, pdq_list)
    if any(isinstance(image, str) and image != image_of(image) for image in given):
        raise SetupError("Give the image's sha256 alone, and its caption with --overlay-text.")
    listed = _pdq_list(pdq_list) if pdq_list else None

    def describe(image: str | Path) -> Feedback:
        if isinstance(image, str):
            return _feedback(fields | {"sha256": image})
        return _feedback(fields | {"image_base64": base64.b64encode(_read(image)).decode()})

    if given:
        run(settings, commands.decide(settings, keys, map(describe, given)))
        for key, image in zip(keys, given, strict=True):
            print(printable(key if isinstance(image, str) else f"{key}  {path_id(image)}"))
    if listed:
        entries = listed.entries(commands.now(), checked.moderator)
        labelled = (entry.model_copy(update={"labels": checked.labels}) for entry in entries)
        run(settings, commands.write(settings, labelled))
    added = len(given) + (len(listed.hashes) if listed else 0)
    stderr.print(f"Added {added:,} to {settings.bank_topic} as {decision}")


@bank.command("remove")
@with_settings
def remove(
    entries: Annotated[
        list[str] | None, typer.Argument(help="Entries as `list` prints them, files or folders.")
    ] = None,
    *,
    pdq_list: ListFlag = None,
    moderator: Annotated[
        str | None, typer.Option(metavar="NAME", help="Who decided. By default, your login.")
    ] = None,
    reason: ReasonFlag = None,
    overlay_text: OverlayFlag = None,
    settings: KafkaSettings,
) -> None:
    """Leave images and their captions to the models again. Exits with 1 if one had no entry."""
    keys = _keys(_images(entries or [], needed=not pdq_list), overlay_text, pdq_list)
    listed = [PDQ_KEY + pdq for pdq in _pdq_list(pdq_list).hashes] if pdq_list else []
    everything = list(dict.fromkeys(keys + listed))
    signed = {"moderator": moderator or _login(), "reason": reason}
    checked = _feedback({"sha256": "0" * 64, "decision": "withdraw", **signed})
    removal = commands.remove(settings, everything, checked.moderator, checked.reason)
    removed = run(settings, removal)
    missing = set(everything) - set(removed) - set(map(image_of, removed))
    for key in keys:
        if key in missing:
            stderr.print(f"The bank has no entry {key}")
    asked = len(removed) + len(missing)
    stderr.print(f"Removed {len(removed):,} of {asked:,} from {settings.bank_topic}")
    if missing:
        raise typer.Exit(1)


@bank.command("list")
@with_settings
def list_entries(
    *,
    jsonl: Annotated[
        bool, typer.Option("--jsonl", help="Print each entry whole, as a JSON object.")
    ] = False,
    settings: KafkaSettings,
) -> None:
    """Print each entry: its decision, whether it covers copies, when it was made and by whom."""
    entries = run(settings, commands.read(settings)).bank
    if not jsonl:
        print(_ROW.format("ENTRY", "DECISION", "COPIES", "DECIDED", "MODERATOR"))
    for entry in entries:
        if jsonl:
            print(json.dumps({"entry": entry.key, **entry.model_dump(mode="json")}))
            continue
        copies = "no"
        if entry.pdq or entry.embedding:
            copies = "yes" if entry.words or entry.overlay_sha256 else "near"
        decided = entry.decided_at.strftime(_TIME)
        row = _ROW.format(entry.key, entry.decision, copies, decided, entry.moderator or "-")
        print(printable(row))


@bank.command("history")
@with_settings
def history(
    image: Annotated[
        str, typer.Argument(help="A file, a sha256, or an entry as `list` prints it.")
    ],
    *,
    jsonl: Annotated[
        bool, typer.Option("--jsonl", help="Print each decision whole, as a JSON object.")
    ] = False,
    settings: KafkaSettings,
) -> None:
    """Print every decision on an image, the oldest first. Exits with 1 if there is none."""
    key = key_of(key_or_file(image))
    if not (events := run(settings, commands.history(settings, key))):
        stderr.print(f"The bank has no decision on {key}")
        raise typer.Exit(1)
    if not jsonl:
        print(_HISTORY_ROW.format("DECIDED", "DECISION", "MODERATOR", "CAPTION", "REASON"))
    for event in events:
        if jsonl:
            print(json.dumps(event.model_dump(mode="json")))
            continue
        caption, reason = event.entry.partition("-")[2][:8], " ".join((event.reason or "").split())
        cells = (event.decided_at.strftime(_TIME), event.decision, event.moderator, caption, reason)
        print(printable(_HISTORY_ROW.format(*(cell or "-" for cell in cells))))


@bank.command("export")
@with_settings
def export(settings: KafkaSettings) -> None:
    """Print the decisions that stand on images, as JSON Lines for `memetag train`."""

    async def write() -> None:
        rows = images = 0
        async with aclosing(commands.export(settings)) as found:
            async for feedback in found:
                print(json.dumps(feedback.model_dump(mode="json", exclude_none=True)))
                rows, images = rows + 1, images + bool(feedback.image_base64)
        stderr.print(f"Exported {rows:,} decisions, {images:,} of them with the image")

    run(settings, write())


def key_or_file(given: str) -> str | Path:
    if os.path.exists(given):  # noqa: PTH110 (Path.exists raises on a name too long)
        return Path(given)
    if KEY.fullmatch(key := given.strip().lower()):
        return key
    raise SetupError(f"{path_id(given)} is neither a file nor a sha256 of 64 hexadecimal digits.")


def key_of(image: str | Path) -> str:
    return image if isinstance(image, str) else hashlib.sha256(_read(image)).hexdigest()


def _keys(images: list[str | Path], overlay_text: str | None, pdq_list: Path | None) -> list[str]:
    keys = [key_of(image) for image in images]
    words = _feedback({"sha256": "0" * 64, "decision": "block", "overlay_text": overlay_text})
    if not words.overlay_text:
        return keys
    if (pdq_list and not keys) or any(k.startswith(PDQ_KEY) or k != image_of(k) for k in keys):
        raise SetupError("--overlay-text goes with files, folders and sha256s only.")
    return [entry_key(key, words.overlay_text) for key in keys]


def _images(given: list[str], *, needed: bool) -> list[str | Path]:
    images: list[str | Path] = []
    for each in map(key_or_file, given):
        images += [each] if isinstance(each, str) else find_images([each])
    if needed and not images:
        raise SetupError("There are no images there: give files, folders, sha256s or --pdq-list.")
    return images


def _read(file: Path) -> bytes:
    try:
        image = read_image(file)
    except BadPost as problem:
        raise SetupError(f"{path_id(file)}: {problem}") from None
    if not image:
        raise SetupError(f"{path_id(file)} is empty.")
    return image


def _login() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return None


def _labels(pairs: list[str]) -> dict[str, str]:
    split = [pair.partition("=") for pair in pairs]
    if not all(task and name for task, _, name in split):
        raise SetupError("--label: give TASK=CLASS, such as target=community.")
    return {task: name for task, _, name in split}


def _feedback(fields: dict[str, object]) -> Feedback:
    return Feedback.parse(json.dumps(fields).encode())


def _pdq_list(file: Path) -> PdqList:
    found = read_pdq_list(file)
    if found.too_plain:
        stderr.print(f"Left out {found.too_plain:,} hashes of pictures too plain to match")
    if found.other_kinds:
        stderr.print(f"Left out {found.other_kinds:,} hashes that are not PDQ")
    return found
