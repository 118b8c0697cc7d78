"""`memetag train` and `memetag eval`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from memetag.cli.options import with_settings
from memetag.cli.output import printable, progress
from memetag.models.errors import SetupError
from memetag.models.settings import ModelSettings
from memetag.trainer.settings import TrainSettings

Data = Annotated[
    list[Path],
    typer.Argument(metavar="DATA...", help="Data sets' folders, or CSV or JSON Lines files."),
]
_COLUMNS = {
    "auroc": "AUROC",
    "accuracy": "ACCURACY",
    "macro_f1": "MACRO-F1",
    "recall": "RECALL",
    "false_positive_rate": "FALSE POS",
}


class SplitChoice(StrEnum):
    train = "train"
    val = "val"
    test = "test"
    all = "all"


@with_settings
def train(
    data: Data,
    out: Annotated[Path, typer.Option(metavar="BUNDLE", help="The folder to write.")],
    settings: TrainSettings,
    base: Annotated[
        Path | None,
        typer.Option(
            "--from",
            metavar="BUNDLE",
            help="Keep its parts for which there is no data. `default` is the one that ships.",
        ),
    ] = None,
) -> None:
    """Train a bundle on labelled data."""
    from memetag.models.bundle import Bundle
    from memetag.trainer import train as trainer

    bundle = trainer.train(data, out, Bundle.open(base) if base else None, settings, progress)
    manifest = bundle.manifest
    print(printable(f"{bundle.name} is in {out}"))
    parts = {
        "gate": manifest.gate,
        "harmful": manifest.memetag,
        "hate_speech": manifest.hate_speech,
    }
    for name, part in parts.items():
        if part:
            print(f"{name}: validation AUROC {part.validation['auroc']:.3f}")
    print(f"review threshold: {manifest.review_threshold:.3f}")


@with_settings
def evaluate(
    data: Data,
    settings: ModelSettings,
    split: Annotated[
        SplitChoice, typer.Option(help="Rows that have no split are always measured.")
    ] = SplitChoice.test,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write eval.json and report.html.")
    ] = None,
) -> None:
    """Measure a bundle on labelled data."""
    from memetag.models.pipeline import Pipeline
    from memetag.trainer import evaluation, report

    pipeline = Pipeline.load(settings)
    cases = evaluation.judge_data(data, split.value, pipeline, progress)
    result = evaluation.evaluate(cases, pipeline.judge.model, split.value)
    for name, section in result.sections().items():
        print(f"{name.upper():<24} {'ROWS':>6}", *(f"{title:>9}" for title in _COLUMNS.values()))
        for source, measures in section.items():
            found = (measures.metrics.get(column) for column in _COLUMNS)
            cells = (f"{e.value:>9.3f}" if e else f"{'-':>9}" for e in found)
            print(f"{printable(source):<24} {measures.rows:>6}", *cells)
        print()
    if out:
        page = report.html_report(result, cases, pipeline.gate_encoder)
        try:
            out.mkdir(parents=True, exist_ok=True)
            (out / "eval.json").write_text(result.model_dump_json(indent=2), encoding="utf-8")
            (out / "report.html").write_text(page, encoding="utf-8", errors="replace")
        except OSError as error:
            raise SetupError(f"Cannot write to {out} ({error.strerror}): set --out.") from error
        print(printable(f"The report is {out / 'report.html'}"))
