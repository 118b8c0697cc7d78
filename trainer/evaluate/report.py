"""An evaluation as `eval.json`, and as one HTML file that needs nothing else."""

import base64
import io
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from pydantic_core import to_jsonable_python
from sklearn.calibration import calibration_curve
from sklearn.manifold import TSNE
from sklearn.metrics import precision_recall_curve, roc_curve

from memetag.models.detectors.gate import Gate, gate_inputs
from memetag.models.errors import SetupError
from memetag.models.pipeline import Pipeline
from memetag.trainer.data.samples import content_of, shrunk
from memetag.trainer.evaluate.card import TEMPLATES
from memetag.trainer.evaluate.evaluation import Evaluation, Judged, tables
from memetag.trainer.evaluate.opinions import Share
from memetag.trainer.evaluate.promotion import Comparison

_MOST_POINTS = 1500


def write(
    out: Path,
    evaluations: Sequence[Evaluation],
    comparisons: Sequence[Comparison],
    rows: Sequence[Judged],
    pipeline: Pipeline,
    shares: Sequence[Share] = (),
) -> None:
    """The first evaluation is of `pipeline` on `rows`. A second is what it was compared with."""
    result = dict(
        evaluations[0],
        against=next(iter(evaluations[1:]), None),
        comparisons=comparisons,
        second_opinion=shares,
    )
    labelled = [row for row in rows if row.example.harmful is not None]
    page = TEMPLATES.get_template("report.html").render(
        result,
        tables=tables(evaluations),
        rows=rows,
        figures={
            "pipeline": _curves([row for row in labelled if row.sample]),
            "texts": _curves([row for row in labelled if not row.sample]),
            "gate": _gate_figure(rows, pipeline),
        },
        jpeg=lambda example: base64.b64encode(shrunk(content_of(example), 400)).decode(),
    )
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / "eval.json").write_text(json.dumps(result, indent=2, default=to_jsonable_python))
        (out / "report.html").write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise SetupError(f"Cannot write to {out} ({error.strerror}): set --out.") from error


def _curves(rows: Sequence[Judged]) -> str | None:
    figure = Figure(figsize=(13, 4), layout="constrained")
    roc, precision, calibration = figure.subplots(1, 3)
    for source in sorted({row.example.source for row in rows}):
        some = [(row.example.harmful, row.risk) for row in rows if row.example.source == source]
        truth, risk = zip(*some, strict=True)
        if len(set(truth)) == 2:
            roc.plot(*roc_curve(truth, risk)[:2], label=source.replace("$", r"\$"))
            precision.plot(*precision_recall_curve(truth, risk)[1::-1])
            calibration.plot(*calibration_curve(truth, risk, n_bins=8)[::-1], marker="o")
    if not roc.lines:
        return None
    roc.legend(loc="lower right")
    for axes in (roc, calibration):
        axes.plot([0, 1], [0, 1], ":", color="grey")
    roc.set(title="ROC", xlabel="False-positive rate", ylabel="Recall")
    precision.set(title="Precision and recall", xlabel="Recall", ylabel="Precision", ylim=(0, 1.03))
    calibration.set(title="Calibration", xlabel="Risk", ylabel="Share that is harmful")
    return _png(figure)


def _gate_figure(judged: Sequence[Judged], pipeline: Pipeline) -> str | None:
    rows = [row for row in judged if row.example.meme is not None and row.assessment.gate]
    gate = next((detector for detector in pipeline.detectors if isinstance(detector, Gate)), None)
    if not gate or len(rows) < 4:
        return None
    figure = Figure(figsize=(13, 4.5), layout="constrained")
    histogram, scatter = figure.subplots(1, 2)
    distance = np.array([row.assessment.gate.distance for row in rows if row.assessment.gate])
    is_meme = np.array([row.example.meme for row in rows], bool)
    shown = np.random.default_rng(0).permutation(len(rows))[:_MOST_POINTS]
    pairs = [sample.pair(gate.inputs) for i in shown if (sample := rows[i].sample)]
    tsne = TSNE(perplexity=min(30, len(shown) - 1), init="random", random_state=0)
    points = tsne.fit_transform(np.hstack(gate_inputs(pairs)))
    edges = np.histogram_bin_edges(distance, 40)
    for label, side in (("memes", is_meme), ("others", ~is_meme)):
        histogram.hist(distance[side], edges, alpha=0.6, label=label)
        scatter.scatter(*points[side[shown]].T, s=8, alpha=0.6)
    histogram.legend()
    histogram.set(title="Distance between picture and words", xlabel="Distance", ylabel="Images")
    scatter.set(title="t-SNE of the gate's inputs", xticks=[], yticks=[])
    return _png(figure)


def _png(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100, metadata={"Software": None})
    return base64.b64encode(buffer.getvalue()).decode()
