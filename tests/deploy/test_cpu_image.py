"""Commands and a worker, with every package hidden that the CPU image lacks."""

import json
from importlib.metadata import packages_distributions

import pytest
from image_size import installed
from kafka_rig import Rig, json_post

from memetag.samples import draw_meme

WORDS = "GOOD MORNING EVERYONE"
# Python imports a sitecustomize.py as it starts, in the worker's other processes too.
HIDING = """
import sys
from importlib.machinery import PathFinder

class Hiding(PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        return None if name in {hidden} else super().find_spec(name, *rest)

sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding
"""


@pytest.fixture(scope="module")
def lacking():
    packages = {"memetag", *installed()}
    modules = {name for name, of in packages_distributions().items() if packages.isdisjoint(of)}
    assert {"torch", "nvidia", "triton", "transformers", "open_clip", "onnx"} <= modules
    return modules


@pytest.fixture
def without(tmp_path, pipeline):
    """The environment that hides these modules. `pipeline` has converted the models."""

    def environment(modules):
        (tmp_path / "sitecustomize.py").write_text(HIDING.format(hidden=modules))
        return {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1", "MEMETAG_DEVICE": "cpu"}

    return environment


@pytest.fixture
def serving(without, lacking):
    """The image has these three only for `eval` and `models promote`."""
    return without(lacking | {"matplotlib", "scipy", "sklearn"})


@pytest.fixture
def meme(tmp_path):
    (file := tmp_path / "meme.png").write_bytes(draw_meme(WORDS))
    return file


@pytest.mark.usefixtures("stored_pipeline")  # which converts the encoder of format 1
def test_scan_judges_with_a_bundle_of_format_1(serving, run_memetag, meme, stored):
    registry = stored / "registry"
    result = run_memetag("scan", meme, "--registry", registry, "--format", "jsonl", **serving)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["text"] == WORDS


def test_a_worker_judges_and_doctor_passes(serving, run_memetag, meme, stack):
    with Rig(stack, environment=serving) as rig:
        rig.worker().ready()
        verdict = rig.judge(json_post(meme.read_bytes(), caption="bonjour à tous mes chers amis"))
        assert (verdict["text"], verdict["decision"]) == (WORDS, "allow")
        result = run_memetag("doctor", *rig.flags(), "--redis-url", stack.redis.url, **serving)
        assert result.returncode == 0, result.stdout + result.stderr


def test_eval_writes_its_report(without, lacking, run_memetag, meme, tmp_path):
    (data := tmp_path / "rows.csv").write_text(f"image,label\n{meme.name},0")
    result = run_memetag("eval", data, "--out", tmp_path / "out", **without(lacking))
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "out/report.html").exists()


@pytest.mark.parametrize(
    ("arguments", "task"),
    [
        (["train", "--out", "bundle"], "Training"),
        (["scan", "--device", "cuda"], "A card"),
        (["scan", "--cache-dir", "empty"], "Converting a model"),
    ],
)
def test_what_needs_torch_says_so(
    without, lacking, run_memetag, meme, arguments, task, monkeypatch
):
    monkeypatch.chdir(meme.parent)
    result = run_memetag(*arguments, meme, **without(lacking))
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert result.stderr.splitlines()[-1].startswith(f"memetag: {task} needs")
