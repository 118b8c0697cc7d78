"""The papers' equations, worked out a second way."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

from memetag.cli.output import progress
from memetag.models.detectors.gate import cca_svm, siamese
from memetag.models.detectors.layers import plain_head
from memetag.models.detectors.memetag import memetag, worst_windows
from memetag.models.detectors.paired import Pair
from memetag.trainer.fit.atin import Atin
from memetag.trainer.fit.fitting import calibrated
from memetag.trainer.fit.gate import fit_cca_svm, fit_siamese
from memetag.trainer.fit.memetag import arcface, joint_loss
from memetag.trainer.fit.networks import MemeTag
from memetag.trainer.fit.tasks import MISSING, classification_loss
from memetag.trainer.settings import TrainSettings


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def served(forward, weights, image, text):
    """As a CPU serves it, with numpy, which must agree with torch."""
    head = plain_head(forward, {name: x.numpy() for name, x in weights.items()})
    found = [torch.from_numpy(x) for x in head(image.numpy(), text.numpy())]
    torch.testing.assert_close(found, forward(weights, image, text), rtol=1e-4, atol=1e-4)
    return found


def test_memetag_blends_normalises_and_multiplies():
    network = MemeTag(8, 6, 16, [2, 3], 0).eval()
    image, text = torch.randn(4, 8), torch.randn(4, 6)

    def branch(part, x):
        projected = part.projection["0"](x)
        adapted = torch.relu(
            torch.relu(projected @ part.adapter["0"].weight.T) @ part.adapter["2"].weight.T
        )
        return functional.layer_norm(0.2 * adapted + 0.8 * projected, [16]) + part.norm.bias

    fused = branch(network.image, image) * branch(network.text, text)
    hidden = torch.relu(network.pre_output["1"](fused))
    *cosines, tag = served(partial(memetag, tasks=2), network.state_dict(), image, text)
    for head, found in zip(network.heads, cosines, strict=True):
        expected = functional.cosine_similarity(hidden[:, None], head.weight[None], dim=-1)
        torch.testing.assert_close(found, expected)
    first, second = network.reconstruction.values()
    torch.testing.assert_close(tag, functional.normalize(second(torch.relu(first(fused)))))


def test_the_worst_window_of_each_text_decides():
    network = MemeTag(8, 8, 16, [2], 0).served()
    rng = np.random.default_rng(0)
    texts = [Pair(image=rng.normal(size=8), text=rng.normal(size=(n, 8))) for n in (5, 1, 1030)]
    alone = [
        [worst_windows(network, [Pair(image=e.image, text=w[None])])[0] for w in e.text]
        for e in texts
    ]
    assert worst_windows(network, texts)[0] == pytest.approx(
        np.hstack([*map(max, alone)]), abs=1e-5
    )


def test_arcface_widens_only_the_true_angle():
    cosines = torch.tensor([[math.cos(0.5), math.cos(1.0)]])
    expected = torch.tensor([[30 * math.cos(0.5), 30 * math.cos(1.2)]])
    torch.testing.assert_close(arcface(cosines, torch.tensor([1]), 0.2), expected)


def test_the_losses_are_mixed_by_lambda():
    cosines, labels = [torch.tensor([[0.1, 0.0]])], torch.tensor([[1]])
    tag, target = torch.tensor([[1.0, 0.0]]), torch.tensor([[3.0, 3.0]])
    settings = TrainSettings(margin=0, reconstruction=0.25)
    loss = joint_loss(cosines, tag, labels, target, torch.ones(1), settings)
    expected = 0.75 * math.log(1 + math.exp(3)) + 0.25 * (1 - math.sqrt(0.5))
    assert float(loss) == pytest.approx(expected, abs=1e-4)


def test_a_missing_label_teaches_nothing():
    logits = [torch.randn(2, 2, requires_grad=True), torch.randn(2, 3, requires_grad=True)]
    classification_loss(logits, torch.tensor([[0, MISSING], [1, 2]]), torch.ones(2)).backward()
    assert logits[1].grad.abs().sum(dim=1).gt(0).tolist() == [False, True]


def test_atin_adds_what_its_query_attends_to_then_normalises_and_averages():
    atin, keywords = Atin(8, 1), torch.randn(10, 8)
    q, k, v = atin.attention.in_proj_weight.chunk(3)
    attention = torch.softmax((keywords @ k.T) @ (q @ atin.query.flatten()) / math.sqrt(8), dim=0)
    context = atin.attention.out_proj(attention @ (keywords @ v.T))
    expected = functional.layer_norm(keywords + context, [8]).mean(dim=0)
    torch.testing.assert_close(atin(keywords[None])[0], expected)


def test_calibration_never_turns_a_score_upside_down():
    right, wrong = (
        calibrated([10, 11, 12, 13], labels).calibration
        for labels in ([False, False, True, True], [True, True, False, False])
    )
    assert right(10) < 0.1 < 0.9 < right(13)
    assert 0.45 < wrong(10) < wrong(13) < 0.55


def auroc(margin, truth):
    return (margin[truth][:, None] > margin[~truth]).float().mean()


@pytest.mark.parametrize("side", [1, -1])
def test_the_siamese_gate_puts_memes_on_one_side_of_the_distance(side, monkeypatch):
    monkeypatch.setattr("memetag.trainer.fit.fitting._FEWEST_STEPS", 0)  # for speed
    is_meme = torch.arange(400) % 2 == 0
    image, text = torch.randn(400, 32) + is_meme[:, None], torch.randn(400, 32)
    gate = fit_siamese(image[:300], text[:300], is_meme[:300], side, progress)
    margin, distance = served(siamese, gate, image[300:], text[300:])
    assert auroc(margin, is_meme[300:]) > 0.95
    assert auroc(side * distance, is_meme[300:]) > 0.95


def test_the_cca_gate_learns_whether_the_words_describe_the_picture():
    """Neither half says anything by itself: only their agreement does."""
    image, is_meme = torch.randn(900, 8), torch.arange(900) % 2 == 0
    text = torch.where(is_meme[:, None], torch.randn(900, 8), image + 0.1 * torch.randn(900, 8))
    gate = fit_cca_svm(image[:700], text[:700], is_meme[:700])
    margin, distance = served(cca_svm, gate, image[700:], text[700:])
    assert auroc(margin, is_meme[700:]) > 0.9
    assert auroc(distance, is_meme[700:]) > 0.9
