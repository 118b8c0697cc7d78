"""Results on stdout; progress and messages on stderr."""

import csv
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from typing import Self

from rich.console import Console

from memetag.models.policy import SECOND_OPINION
from memetag.models.verdict import BANK_REASONS, Verdict

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_ROW = "{:<8}  {:>4}  {:<4}  {:<4}  {:<6}  {:<24}  {}"
_EXCERPT = 60


class Format(StrEnum):
    table = "table"
    jsonl = "jsonl"
    csv = "csv"


class VerdictWriter:
    """Prints each verdict as it arrives, so a long run holds none in memory."""

    def __init__(self, format: Format) -> None:
        self._format = format
        self._started = False
        self._scores: list[str] = []  # the CSV's columns, which a later bundle cannot change

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        sys.stdout.flush()

    def write(self, verdict: Verdict) -> None:
        if self._format is Format.jsonl:
            print(verdict.model_dump_json())
        elif self._format is Format.csv:
            writer = csv.writer(sys.stdout, lineterminator="\n")
            if not self._started:
                fixed = _cells(verdict, [])
                self._scores = [name for name, _ in verdict.scores if name not in fixed]
                writer.writerow(_cells(verdict, self._scores))
            writer.writerow(map(_inert, _cells(verdict, self._scores).values()))
        else:
            if not self._started:
                print(_ROW.format("DECISION", "RISK", "MEME", "LANG", "CACHED", "ID", "TEXT"))
            print(_row(verdict))
        self._started = True
        sys.stdout.flush()


def printable(text: str) -> str:
    """One line that cannot move the cursor, recolour a terminal or reorder what is around it."""
    return "".join(c if c.isprintable() else " " for c in text)


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """The first and last columns are set to the left, and the figures between to the right."""
    table = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for first, *middle, last in table:
        print(first.ljust(widths[0]), *map(str.rjust, middle, widths[1:]), last, sep="  ")


def _row(verdict: Verdict) -> str:
    """A post that a score flags shows the worst score's sentence in place of its text."""
    worst = verdict.evidence[0] if verdict.evidence else None
    text = (worst.text if worst else verdict.text) or ""
    if worst and worst.score == SECOND_OPINION:
        text = verdict.explanation or ""
    if len(text) > _EXCERPT:
        text = text[: _EXCERPT - 3] + "..."
    if worst:
        text = f"({worst.score}{_place(verdict, worst.part)}) {text}"
    if by_bank := [reason for reason in verdict.reasons if reason in BANK_REASONS.values()]:
        text = f"({', '.join(by_bank)}) {text}"
    if verdict.second_opinion and verdict.second_opinion.status != "answered":
        text = f"(no second opinion: {verdict.second_opinion.status}) {text}"
    if verdict.error:
        text = f"({verdict.error.message})"
    elif failure := verdict.failure:
        text = f"{text} (Not all was judged. {failure.message})"
    elif verdict.unexamined:
        text = f"(unexamined: {', '.join(verdict.unexamined)}) {text}"
    answer = {True: "yes", False: "no", None: "-"}
    risk = "-" if verdict.risk is None else f"{verdict.risk:.2f}"
    meme, language, cached = (
        answer[verdict.is_meme],
        verdict.language or "-",
        answer[verdict.cached],
    )
    row = _ROW.format(verdict.decision, risk, meme, language, cached, verdict.id, text)
    return printable(row).rstrip()


def _place(verdict: Verdict, part: int | None) -> str:
    """Nothing for a post that has only one."""
    if len(verdict.parts) + bool(verdict.caption) < 2:
        return ""
    return " in the caption" if part is None else f" in part {part}"


def _cells(verdict: Verdict, columns: Sequence[str]) -> dict[str, object]:
    scores = verdict.scores.model_dump(exclude_none=True)
    return {
        "id": verdict.id,
        "decision": verdict.decision,
        "reasons": " ".join(verdict.reasons),
        "risk": verdict.risk,
        "is_meme": verdict.is_meme,
        **{name: scores.pop(name, None) for name in columns},
        "labels": " ".join(f"{task}={label}" for task, label in verdict.labels.items()),
        "tags": ", ".join(verdict.tags),
        "text": verdict.text,
        "language": verdict.language,
        "evidence": " | ".join(
            ": ".join(filter(None, [each.score + _place(verdict, each.part), each.text]))
            for each in verdict.evidence
        ),
        "unexamined": " ".join(verdict.unexamined),
        "error": verdict.failure and verdict.failure.message,
        "sha256": verdict.sha256,
        "model": verdict.model,
        "cached": verdict.cached,
        "parts": " ".join(part.decision for part in verdict.parts),
        "opinion": verdict.second_opinion and verdict.second_opinion.status,
        "explanation": verdict.explanation,
        "other_scores": " ".join(f"{name}={score}" for name, score in scores.items()),
    }


def _inert(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


@contextmanager
def progress(description: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Yields `advance(n=1)`. A bar on a terminal; in a log, a line for each tenth of long work."""
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=stderr,
        transient=True,
        # Results print above the bar on a terminal, and must not be drawn into stderr otherwise.
        redirect_stdout=sys.stdout.isatty(),
        disable=not stderr.is_terminal,
    ) as bar:
        task = bar.add_task(description, total=total)
        done = 0

        def advance(n: int = 1) -> None:
            nonlocal done
            bar.advance(task, n)
            before, done = done, done + n
            if bar.disable and total and total >= 200 and done * 10 // total > before * 10 // total:
                stderr.print(f"{description}: {done}/{total}")

        yield advance
