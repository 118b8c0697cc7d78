"""From bytes to scores, with the real OCR, encoders and detectors."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from pictures import animation, encode, scene
from PIL import Image

from memetag import Moderator
from memetag.models.bundles.bundle import Bundle
from memetag.models.bundles.manifest import DetectorSpec, Score
from memetag.models.errors import BundleError
from memetag.models.features import Features
from memetag.models.job import Job
from memetag.models.judge import Judge
from memetag.models.pipeline import Pipeline
from memetag.models.post import Content, Envelope
from memetag.models.settings import ModelSettings
from memetag.samples import draw_meme, samples


def outcome(pipeline, image, features=None):
    return pipeline.assess([Job(content=Content(image=image), features=features)])[0]


def test_stored_features_give_the_same_assessment_with_no_encoding(pipeline):
    meme = draw_meme("me on monday", "waiting for friday", seed=1)
    first = outcome(pipeline, meme)
    again = outcome(pipeline, meme, Features.from_bytes(first.features.to_bytes()))
    assert (first.encoded, again.encoded) == (True, False)
    assert again.assessment == first.assessment
    assert "detect" in first.seconds.keys() - again.seconds.keys()


def sampling(pipeline, rate):
    return Pipeline(pipeline.bundle, pipeline.runtime, pipeline.judge, rate)


def test_a_sampled_non_meme_is_scored_and_its_verdict_stays_the_same(pipeline):
    chart = samples()["chart.png"]
    found = [outcome(sampling(pipeline, rate), chart).assessment for rate in (0, 1)]
    assert [(each.is_meme, "harmful" in each.gated_out) for each in found] == [
        (False, False),
        (False, True),
    ]
    plain, sampled = (
        pipeline.judge.verdict(Envelope(id="a"), None, each).model_dump(exclude={"judged_at"})
        for each in found
    )
    assert plain == sampled
    assert sampled["scores"]["harmful"] is None


def test_the_sample_is_a_share_of_the_non_memes_and_the_same_on_every_worker(pipeline):
    chart = samples()["chart.png"]
    features = outcome(pipeline, chart).features
    copies = [chart + b"%d" % n for n in range(200)]  # one picture, with many hashes

    def sample(worker):
        return {c for c in copies if outcome(worker, c, features).assessment.gated_out}

    first, second = (sample(sampling(pipeline, 0.25)) for _ in range(2))
    assert first == second
    assert 25 < len(first) < 75


def test_a_meme_is_never_counted_as_gated_out(pipeline):
    found = outcome(sampling(pipeline, 1), samples()["monday.jpg"]).assessment
    assert (found.is_meme, found.gated_out, "harmful" in found.scores) == (True, {}, True)


def redness():
    """A network whose logit is 10 times the mean of red less green, less 5."""
    nodes = [
        helper.make_node("ReduceMean", ["pixels"], ["means"], axes=[2, 3], keepdims=0),
        helper.make_node("Gemm", ["means", "weights", "bias"], ["logits"]),
    ]
    constants = {"weights": [[10], [-10], [0]], "bias": [-5]}
    graph = helper.make_graph(
        nodes,
        "redness",
        [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, [1, 3, 8, 8])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, 1])],
        [numpy_helper.from_array(np.float32(x), name) for name, x in constants.items()],
    )
    opsets = [helper.make_opsetid("", 13)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def picture_pipeline(runtime, **changes):
    fields = {"kind": "onnx_picture", "files": ["red.onnx"], "options": {"side": 8}} | changes
    spec = DetectorSpec(name="red", needs="picture", scores={"red": Score(threshold=0.9)}, **fields)
    bundle = Bundle.of("colours", [spec], {"red.onnx": redness()})
    return Pipeline(bundle, runtime, Judge.of(bundle, ModelSettings()))


def test_an_onnx_picture_detector_scores_a_picture_with_no_text(runtime):
    red, green = (Image.new("RGB", (64, 64), colour) for colour in ("red", "lime"))
    images = [encode(red), encode(green), animation([scene((64, 64)), red, green], "PNG")]
    verdicts = Moderator(picture_pipeline(runtime)).moderate(images)
    assert [(v.text, v.decision, v.reasons) for v in verdicts] == [
        ("", "review", ["red"]),
        ("", "allow", []),
        ("", "review", ["red"]),
    ]
    assert [v.scores["red"] for v in verdicts] == pytest.approx([0.9933, 0, 0.9933], abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"kind": "unheard_of"}, "kind 'unheard_of': install it"), ({"options": {}}, "options: side")],
)
def test_a_detector_that_cannot_load_is_named(runtime, changes, cause):
    with pytest.raises(BundleError, match=cause):
        picture_pipeline(runtime, **changes)
