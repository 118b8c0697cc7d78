"""One class adds a detector, and its score shows in verdicts, the policy, metrics and `eval`."""

import inspect
import json
import os
from pathlib import Path

import pytest
from kafka_rig import Rig, json_post, plain_picture, until

import memetag
from memetag.models.bundles.bundle import Bundle
from memetag.models.bundles.manifest import DetectorSpec, Score
from memetag.models.detectors import Detector, Finding

HERE = Path(__file__).parent
LOUD, QUIET = "GOOD MORNING EVERYONE", "good morning everyone"


class Shouting(Detector):
    kind = "shouting"

    def detect(self, frames, budget):
        capitals = (sum(map(str.isupper, frame.text)) / len(frame.text) for frame in frames)
        return [Finding({"shouting": 10 * (share - 0.5)}) for share in capitals]


def save_with_shouting(folder):
    scores = {"shouting": Score(threshold=0.9)}
    spec = DetectorSpec(name="shouting", kind="shouting", needs="words", scores=scores)
    default = Bundle.open()
    Bundle.of("mine", [*default.manifest.detectors, spec], default.files).save(folder)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, cache_dir):
    folder = tmp_path_factory.mktemp("plug-in") / "bundle"
    save_with_shouting(folder)
    return folder


@pytest.fixture
def installed(tmp_path):
    """The environment of a process in which this file is an installed package."""
    (package := tmp_path / "shouting-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: shouting\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[memetag.detectors]\nshouting = test_plug_in\n")
    return {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path, HERE, HERE.parent / "benchmarks"]))}


def test_the_manual_shows_this_very_code():
    manual = (HERE.parent / "docs" / "architecture.md").read_text(encoding="utf-8")
    assert inspect.getsource(Shouting) in manual
    assert inspect.getsource(save_with_shouting) in manual


def judged(moderator):
    posts = (memetag.Post(plain_picture(), overlay_text=text) for text in (LOUD, QUIET))
    return moderator.moderate(posts)


def test_its_score_is_in_the_verdict_and_flags_at_the_bundles_threshold(bundle):
    loud, quiet = judged(memetag.Moderator.load(bundle))
    assert (loud.decision, loud.reasons, quiet.decision) == ("review", ["shouting"], "allow")
    assert loud.scores["shouting"] == pytest.approx(0.983, abs=1e-3)
    assert loud.risk > quiet.risk


def test_a_policy_file_can_name_its_score(bundle, tmp_path):
    (policy := tmp_path / "policy.toml").write_text("[shouting]\nblock = 0.95\n")
    loud, quiet = judged(memetag.Moderator.load(bundle, policy=policy))
    assert (loud.decision, loud.reasons, quiet.decision) == ("block", ["shouting"], "allow")


def test_a_worker_publishes_and_counts_its_score(bundle, installed, stack):
    with Rig(stack, environment=installed) as rig:
        worker = rig.worker(model=bundle).ready()
        verdict = rig.judge(json_post(plain_picture(), overlay_text=LOUD))
        assert verdict["reasons"] == ["shouting"]
        total = until(lambda: worker.metric("memetag_score_sum", score="shouting"))
        assert total == verdict["scores"]["shouting"]
        assert worker.metric("memetag_stage_seconds_count", stage="shouting") >= 1


def test_eval_measures_its_score(bundle, installed, run_memetag, tmp_path):
    rows = [f"{n}.png,{LOUD if n % 2 else QUIET},{n % 2},test" for n in range(6)]
    (data := tmp_path / "rows.csv").write_text("\n".join(["image,overlay_text,label,split", *rows]))
    for n in range(6):
        (tmp_path / f"{n}.png").write_bytes(plain_picture(n))
    result = run_memetag("eval", data, "--model", bundle, "--out", tmp_path / "out", **installed)
    assert result.returncode == 0, result.stderr
    assert "SCORE SHOUTING" in result.stdout
    [measures] = json.loads((tmp_path / "out/eval.json").read_text())["scores"]["shouting"].values()
    assert measures["confusion"] == [[3, 0], [0, 3]]
