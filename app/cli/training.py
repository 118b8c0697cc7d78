"""`memetag train` and `memetag eval`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from memetag.cli.options import with_settings
from memetag.cli.output import printable, progress, stderr
from memetag.models.errors import SetupError
from memetag.models.settings import ModelSettings
from memetag.trainer.settings import TrainSettings

if TYPE_CHECKING:
    from memetag.trainer.evaluate.impact import Impact

Data = Annotated[
    list[Path],
    typer.Argument(
        metavar="DATA...", help="Data sets' folders, CSV or JSON Lines files, or feedback."
    ),
]
Images = Annotated[
    list[Path] | None,
    typer.Option(metavar="DIR", help="Where to find the images that feedback names by sha256."),
]
_POLICY_ROW = "{:<24} {:>8} {:>9} {:>9} {:>9} {:>10}  {}"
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


Split = Annotated[SplitChoice, typer.Option(help="Rows that have no split are always measured.")]


def _share(text: str) -> float:
    try:
        share = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        share = 0
    if not 0 < share < 1:
        raise typer.BadParameter("write a share between 0 and 1, such as 0.01 or 1%.")
    return share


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
    images: Images = None,
) -> None:
    """Train a bundle on labelled data."""
    from memetag.models.bundles.bundle import Bundle
    from memetag.trainer import train as trainer

    kept = Bundle.open(base) if base else None
    bundle = trainer.train(data, out, kept, settings, progress, images or [])
    print(printable(f"{bundle.name} is in {out}"))
    for spec in bundle.manifest.detectors:
        for name, score in spec.scores.items():
            auroc = score.validation.get("auroc")
            measured = f", validation AUROC {auroc:.3f}" if auroc else ""
            print(f"{name}: threshold {score.threshold:.3f}{measured}")


@with_settings
def evaluate(
    data: Data,
    settings: ModelSettings,
    split: Split = SplitChoice.test,
    images: Images = None,
    prevalence: Annotated[
        float | None,
        typer.Option(
            parser=_share,
            metavar="SHARE",
            help="Of your posts that are harmful, such as 1%. By default, the data's.",
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write eval.json and report.html.")
    ] = None,
) -> None:
    """Measure a bundle on labelled data."""
    from memetag.models.pipeline import Pipeline
    from memetag.trainer.evaluate import evaluation, report

    examples = evaluation.rows_of(data, split.value, images or [])
    pipeline = Pipeline.load(settings)
    cases = evaluation.judge_examples(examples, pipeline, progress)
    result = evaluation.evaluate(cases, pipeline.judge, split.value, prevalence)
    for name, section in result.sections().items():
        print(f"{name.upper():<24} {'ROWS':>6}", *(f"{title:>9}" for title in _COLUMNS.values()))
        for source, measures in section.items():
            found = (measures.metrics.get(column) for column in _COLUMNS)
            cells = (f"{e.value:>9.3f}" if e else f"{'-':>9}" for e in found)
            print(f"{printable(source):<24} {measures.rows:>6}", *cells)
        print()
    if result.policy:
        _print_policy(result.policy)
    elif prevalence or settings.policy:
        stderr.print("The policy is not measured: that needs harmful and harmless rows.")
    if out:
        page = report.html_report(result, cases, pipeline.gate_encoder)
        try:
            out.mkdir(parents=True, exist_ok=True)
            (out / "eval.json").write_text(result.model_dump_json(indent=2), encoding="utf-8")
            (out / "report.html").write_text(page, encoding="utf-8", errors="replace")
        except OSError as error:
            raise SetupError(f"Cannot write to {out} ({error.strerror}): set --out.") from error
        print(printable(f"The report is {out / 'report.html'}"))


def _print_policy(policy: "Impact") -> None:
    print(
        _POLICY_ROW.format(
            "POLICY", "HARMFUL", "HARMLESS", "RECALL", "FALSE POS", "PER 10,000", "PRECISION (95%)"
        )
    )
    for name, action in policy.actions.items():
        p = action.precision
        rates = (f"{rate:.3f}" for rate in (action.recall, action.false_positive_rate))
        precision = f"{p.value:.3f} ({p.low:.3f}-{p.high:.3f})" if p else "-"
        posts = f"{action.per_10_000_posts:.0f}"
        print(_POLICY_ROW.format(name, action.harmful, action.harmless, *rates, posts, precision))
    print(
        f"Of {policy.harmful} harmful and {policy.harmless} harmless rows. The last two columns "
        f"are at a prevalence of {100 * policy.prevalence:.3g}%."
    )
    for score, review in policy.review_thresholds.items():
        block = policy.block_thresholds.get(score)
        blocks = "never block" if block is None else f"block from {block:.3f}"
        print(f"{score}: review from {review:.3f}, {blocks}")
    print()
