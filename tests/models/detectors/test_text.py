"""The text detector, on a model whose vector is the share of "vermin" and "stab" in a passage."""

import hashlib
import shutil

import numpy as np
import pytest
import safetensors.numpy
from onnx import TensorProto, helper
from pictures import encode, scene
from words import word_tokenizer

import memetag
from memetag.models.bundles.bundle import Bundle
from memetag.models.bundles.manifest import DetectorSpec, Score
from memetag.models.errors import SetupError

PICTURE = encode(scene((32, 32)))
CALM = [f"The garden opens at {hour} and the cafe serves tea and cake." for hour in range(10, 20)]
HATE, THREAT = "They are all v3rm1n!", "I will STAB you."
SWAHILI = "Habari za asubuhi rafiki yangu, leo tunaenda sokoni kununua matunda na mboga"


def mean_of_tokens():
    graph = helper.make_graph(
        [helper.make_node("ReduceMean", ["tokens"], ["mean"], axes=[1], keepdims=0)],
        "mean",
        [helper.make_tensor_value_info("tokens", TensorProto.FLOAT, [1, None, 2])],
        [helper.make_tensor_value_info("mean", TensorProto.FLOAT, [1, 2])],
    )
    opsets = [helper.make_opsetid("", 13)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


@pytest.fixture
def base(tmp_path):
    (folder := tmp_path / "base").mkdir()
    word_tokenizer(["vermin", "stab"]).save(str(folder / "tokenizer.json"))
    table = {"embeddings.word_embeddings.weight": np.eye(6, 2, -4, np.float32)}
    safetensors.numpy.save_file(table, folder / "model.safetensors")
    return folder


@pytest.fixture
def bundle(base, tmp_path, readings, languages, monkeypatch):
    monkeypatch.setattr("memetag.models.detectors.text.Languages", lambda _: languages)
    weights, tokenizer = (
        hashlib.sha256(f.read_bytes()).hexdigest() for f in sorted(base.iterdir())
    )
    model = {"base": str(base), "weights_sha256": weights, "tokenizer_sha256": tokenizer}
    head = {"weight": 90 * np.eye(2, dtype=np.float32), "bias": np.float32([-6, -6])}
    files = {"head.safetensors": safetensors.numpy.save(head), "layers.onnx": mean_of_tokens()}
    spec = DetectorSpec(
        name="text",
        kind="text",
        needs="words",
        scores=dict.fromkeys(["hate_speech", "violence"], Score(threshold=0.5)),
        files=list(files),
        options={
            "text_model": model | {"layers": "layers.onnx", "window": 64},
            "languages": ["en", "fr"],
        },
    )
    Bundle.of("counting", [spec], files).save(tmp_path / "bundle")
    return tmp_path / "bundle"


@pytest.fixture
def judge(bundle):
    def verdict(*sentences, **settings):
        post = memetag.Post(PICTURE, overlay_text=" ".join(sentences))
        return memetag.Moderator.load(bundle, device="cpu", **settings).moderate([post])[0]

    return verdict


def quotes(verdict):
    return [(each.score, each.text) for each in verdict.evidence]


def test_the_worst_sentence_decides_each_score_and_is_its_evidence(judge):
    verdict = judge(*CALM[:3], HATE, *CALM[3:7], THREAT, *CALM[7:])
    assert (verdict.decision, verdict.language, verdict.unexamined) == ("review", "en", [])
    assert dict(quotes(verdict)) == {"violence": THREAT, "hate_speech": HATE}
    assert quotes(judge(HATE)) == [("hate_speech", HATE)]


def test_a_long_harmless_text_scores_no_higher_than_a_short_one(judge):
    short, long = judge(CALM[0]), judge(*CALM)
    assert (long.decision, long.evidence) == ("allow", [])
    assert long.scores.hate_speech <= short.scores.hate_speech


def test_the_evidence_is_right_when_the_budget_cuts_windows_and_sentences(judge, monkeypatch):
    monkeypatch.setattr("memetag.models.extraction.TEXT_SECONDS", 0.017)
    # Passages that are alike in their tokens cost nothing, so these differ.
    filler = [f"We walk {'on and ' * n}on, vermin or {'no ' * 20}not." for n in range(1, 12)]
    verdict = judge(CALM[0], THREAT, *filler, HATE)
    assert (quotes(verdict), verdict.unexamined) == ([("violence", THREAT)], ["text"])


def test_with_no_budget_to_find_the_sentence_the_start_of_the_text_is_quoted(judge, monkeypatch):
    monkeypatch.setattr("memetag.models.pipeline.DETECTOR_SECONDS", 0)
    verdict = judge(THREAT, *CALM)
    assert quotes(verdict) == [("violence", f"{verdict.text[:400]}…")]
    assert verdict.unexamined == ["text"]


def test_with_text_off_nothing_is_quoted(judge):
    verdict = judge(*CALM, THREAT, verdict_text=False)
    assert quotes(verdict) == [("violence", None)]
    assert "stab" not in verdict.model_dump_json().lower()


@pytest.mark.parametrize(
    ("text", "language", "unexamined"),
    [
        ("Je suis en retard pour le train", "fr", []),
        ("WHFN YOU SFE THF BOSS COMNG", "en", []),
        ("😂", None, []),
        (SWAHILI, "sw", ["unsupported_language"]),
        (f"{' '.join(CALM)}\n\n{SWAHILI}", "en", ["unsupported_language"]),
    ],
    ids=["checked", "garbled", "no words", "unchecked", "unchecked beside English"],
)
def test_a_language_that_was_not_checked_goes_to_review(judge, text, language, unexamined):
    verdict = judge(text)
    assert (verdict.language, verdict.unexamined) == (language, unexamined)
    assert verdict.decision == ("review" if unexamined else "allow")


def test_a_policy_may_allow_it_and_the_verdict_still_says_so(judge, tmp_path):
    (policy := tmp_path / "policy.toml").write_text('[unexamined]\nunsupported_language = "allow"')
    verdict = judge(SWAHILI, policy=policy)
    assert (verdict.decision, verdict.unexamined) == ("allow", ["unsupported_language"])


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_another_base_model_than_it_was_trained_on_is_refused(judge, base, name):
    with (base / name).open("ab") as file:
        file.write(b" ")
    with pytest.raises(SetupError, match=f"{name} is not the file that the bundle was trained"):
        judge(HATE)


def test_after_the_first_start_the_cache_is_all_that_it_needs(judge, base, tmp_path):
    judge(HATE)
    shutil.rmtree(base)
    base.mkdir()  # or its name would be looked up on the hub
    copy = shutil.copytree(tmp_path / "cache", tmp_path / "copy")
    assert judge(HATE, cache_dir=copy).decision == "review"
    with pytest.raises(SetupError, match="Cannot fetch"):
        judge(HATE, cache_dir=tmp_path / "empty")
