"""`memetag train` and `memetag eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from memetag.cli.options import with_settings
from memetag.cli.output import print_table, printable, progress, stderr
from memetag.models.errors import needing_torch
from memetag.models.settings import ModelSettings
from memetag.trainer.settings import TrainSettings

if TYPE_CHECKING:
    from memetag.trainer.evaluate.metrics import Impact
    from memetag.trainer.evaluate.opinions import Share
    from memetag.trainer.evaluate.promotion import Comparison

Data = Annotated[
    list[Path], typer.Argument(metavar="DATA...", help="Folders, CSV or JSON Lines, or feedback.")
]
Images = Annotated[
    list[Path] | None,
    typer.Option(metavar="DIR", help="Where to find the images that feedback names by sha256."),
]
Split = Annotated[
    Literal["train", "val", "test", "all"],
    typer.Option(help="Rows that have no split are always measured."),
]
_DIFFERENCES_SHOWN = 10
_METRICS = ("auroc", "accuracy", "macro_f1", "recall", "false_positive_rate")
_TITLES = ("AUROC", "ACCURACY", "MACRO-F1", "RECALL", "FALSE POS")
_AT_PREVALENCE = ("PER 10,000", "PRECISION (95%)")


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
            help="Refresh this bundle: the data corrects its scores, and its weights and "
            "thresholds stay. See --afresh. `default` is the one that ships.",
        ),
    ] = None,
    images: Images = None,
) -> None:
    """Train a bundle on labelled data, or refresh one with new labels."""
    from memetag.models.bundles.bundle import Bundle

    with needing_torch("Training"):
        from memetag.trainer import train as trainer

    kept = Bundle.open(base) if base else None
    bundle = trainer.train(data, out, kept, settings, progress, images or [])
    print(printable(f"{bundle.name} is in {out}"))
    for spec in bundle.manifest.detectors:
        for name, score in spec.scores.items():
            auroc = score.validation.get("auroc")
            measured = f", validation AUROC {auroc:.3f}" if auroc is not None else ""
            print(f"{name}: threshold {score.threshold:.3f}{measured}")


@with_settings
def evaluate(
    data: Data,
    settings: ModelSettings,
    split: Split = "test",
    images: Images = None,
    prevalence: Annotated[
        float | None,
        typer.Option(
            parser=_share,
            metavar="SHARE",
            help="Of your posts that are harmful, such as 1%. By default, the data's.",
        ),
    ] = None,
    against: Annotated[
        Path | None, typer.Option(metavar="BUNDLE", help="The current bundle, to show beside it.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write eval.json and report.html.")
    ] = None,
) -> None:
    """Measure a bundle on labelled data."""
    from memetag.models.pipeline import Pipeline
    from memetag.trainer.data.datasets import read_split
    from memetag.trainer.evaluate import evaluation, opinions, promotion, report

    examples = read_split(data, split, images or [])
    pipelines = [Pipeline.load(settings)]
    if against:
        pipelines.append(Pipeline.load(settings.model_copy(update={"model": against})))
    judged = [evaluation.judge_examples(examples, pipeline, progress) for pipeline in pipelines]
    results = [evaluation.evaluate(rows, split, prevalence) for rows in judged]
    for title, rows in evaluation.tables(results).items():
        table: list[list[object]] = [[title.upper(), "ROWS", *_TITLES, "BUNDLE"]]
        for source, model, measures in rows:
            cells = (f"{e.value:.3f}" if e else "-" for e in map(measures.metrics.get, _METRICS))
            table.append([source, measures.rows, *cells, model])
        print_table(table)
        print()
    comparisons = promotion.compare(judged[1], judged[0]) if against else []
    print_comparisons(comparisons)
    if results[0].policy:
        _print_policy(results[0].policy)
    elif prevalence or settings.policy:
        stderr.print("The policy is not measured: that needs harmful and harmless rows.")
    shares = []
    if settings.second_opinion_url or "second_opinion_share" in settings.model_fields_set:
        shares = opinions.by_share(judged[0], settings, prevalence, progress)
        _print_shares(shares)
    if out:
        report.write(out, results, comparisons, judged[0], pipelines[0], shares)
        print(printable(f"The report is {out / 'report.html'}"))


def print_comparisons(comparisons: list["Comparison"]) -> None:
    for c in comparisons:
        header = (c.rows.upper(), "ROWS", "CURRENT", "CANDIDATE", "CHANGE (95%)")
        print_table([header, *((each.measure, each.rows, *each.figures()) for each in c.changes)])
        if measures := ", ".join(c.unsettled):
            print(f"Too few {c.rows} to tell whether the candidate is worse in: {measures}.")
        if shown := [list(row.values()) for row in c.differences[:_DIFFERENCES_SHOWN]]:
            print(f"\n{c.rows.capitalize()} with another decision: {len(c.differences)}")
            print_table([["ROW", "LABEL", "CURRENT", "CANDIDATE"], *shown])
        print()


def _print_shares(shares: list["Share"]) -> None:
    if not shares:
        stderr.print("Second opinions are not measured: that needs harmful and harmless images.")
        return
    header = ("SECOND OPINION", "REQUESTS", "PER 10,000", "REACHED", *_TITLES[-2:], "UNANSWERED")
    print_table([header, *(share.cells() for share in shares)])
    print("REACHED is the share of harm that is flagged or sent: the most that recall can be.")
    print()


def _print_policy(policy: "Impact") -> None:
    table: list[list[object]] = [["POLICY", "HARMFUL", "HARMLESS", *_TITLES[-2:], *_AT_PREVALENCE]]
    for name, action in policy.actions.items():
        p = action.precision
        rates = (f"{rate:.3f}" for rate in (action.recall, action.false_positive_rate))
        precision = f"{p.value:.3f} ({p.low:.3f}-{p.high:.3f})" if p else "-"
        posts = f"{action.per_10_000_posts:.0f}"
        table.append([name, action.harmful, action.harmless, *rates, posts, precision])
    print_table(table)
    print(
        f"Of {policy.harmful} harmful and {policy.harmless} harmless rows. The last two columns "
        f"are at a prevalence of {100 * policy.prevalence:.3g}%."
    )
    for score, review in policy.review_thresholds.items():
        block = policy.block_thresholds.get(score)
        blocks = "never block" if block is None else f"block from {block:.3f}"
        print(f"{score}: review from {review:.3f}, {blocks}")
    print()
