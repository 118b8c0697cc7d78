"""An evaluation as one HTML file that needs nothing else."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from sklearn.calibration import calibration_curve
from sklearn.manifold import TSNE
from sklearn.metrics import precision_recall_curve, roc_curve

from memetag.models.detectors.gate import gate_inputs
from memetag.models.encoders.clip import Encoder
from memetag.trainer.data.samples import content_of, shrunk
from memetag.trainer.evaluate.card import TEMPLATES
from memetag.trainer.evaluate.evaluation import Case, Evaluation, gate_cases

_ERRORS_SHOWN = 12
_MOST_POINTS = 1500


def html_report(evaluation: Evaluation, cases: Sequence[Case], gate_encoder: Encoder) -> str:
    images = [case for case in cases if case.sample]
    labelled = [case for case in cases if case.example.harmful is not None]
    figures = {
        "pipeline": _curves([case for case in labelled if case.sample]),
        "hate_speech": _curves([case for case in labelled if not case.sample]),
        "gate": _gate_figure(gate_cases(cases), gate_encoder),
    }
    missed = [c for c in images if c.example.harmful and not c.flagged]
    wronged = [c for c in images if c.flagged and False in (c.example.harmful, c.example.meme)]
    errors = {
        "Harmful, and not flagged": sorted(missed, key=lambda case: case.risk),
        "Harmless, and flagged": sorted(
            (case for case in wronged if not case.example.harmful), key=lambda case: -case.risk
        ),
    }
    return TEMPLATES.get_template("report.html").render(
        evaluation=evaluation,
        figures={name: _png(figure) for name, figure in figures.items() if figure},
        errors={
            title: [(case, _picture(case)) for case in worst[:_ERRORS_SHOWN]]
            for title, worst in errors.items()
            if worst
        },
    )


def _curves(cases: Sequence[Case]) -> Figure | None:
    figure = Figure(figsize=(13, 4), layout="constrained")
    roc, precision, calibration = figure.subplots(1, 3)
    for source in sorted({case.example.source for case in cases}):
        rows = [(c.example.harmful, c.risk) for c in cases if c.example.source == source]
        truth, risk = zip(*rows, strict=True)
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
    return figure


def _gate_figure(cases: Sequence[Case], encoder: Encoder) -> Figure | None:
    if len(cases) < 4:
        return None
    figure = Figure(figsize=(13, 4.5), layout="constrained")
    histogram, scatter = figure.subplots(1, 2)
    distance = np.array([case.assessment.gate.distance for case in cases if case.assessment.gate])
    is_meme = np.array([case.example.meme for case in cases], bool)
    shown = np.random.default_rng(0).permutation(len(cases))[:_MOST_POINTS]
    embeddings = [sample.embedding(encoder) for i in shown if (sample := cases[i].sample)]
    tsne = TSNE(perplexity=min(30, len(shown) - 1), init="random", random_state=0)
    points = tsne.fit_transform(np.hstack([x.numpy() for x in gate_inputs(embeddings)]))
    edges = np.histogram_bin_edges(distance, 40)
    for label, rows in (("memes", is_meme), ("others", ~is_meme)):
        histogram.hist(distance[rows], edges, alpha=0.6, label=label)
        scatter.scatter(*points[rows[shown]].T, s=8, alpha=0.6)
    histogram.legend()
    histogram.set(title="Distance between picture and words", xlabel="Distance", ylabel="Images")
    scatter.set(title="t-SNE of the gate's inputs", xticks=[], yticks=[])
    return figure


def _png(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100, metadata={"Software": None})
    return _data_url("png", buffer.getvalue())


def _picture(case: Case) -> str:
    return _data_url("jpeg", shrunk(content_of(case.example), 400))


def _data_url(format: str, data: bytes) -> str:
    return f"data:image/{format};base64,{base64.b64encode(data).decode()}"
