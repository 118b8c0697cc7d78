"""Training and evaluation from end to end, on drawn images whose "harm" is talk of storms."""

import csv
import json
import shutil

import pytest
from pictures import card, encode

import memetag
from memetag.cli.output import progress
from memetag.models.bundles.bundle import Bundle
from memetag.models.errors import DataError
from memetag.models.job import Job
from memetag.models.judge import Judge
from memetag.models.ocr.reader import Ocr
from memetag.models.pipeline import Pipeline
from memetag.models.post import Content
from memetag.models.runtime.device import Runtime
from memetag.models.settings import ModelSettings
from memetag.samples import draw_meme
from memetag.trainer.settings import TrainSettings
from memetag.trainer.train import train

pytestmark = pytest.mark.slow

THINGS = [
    "dog",
    "cat",
    "bus",
    "town",
    "farm",
    "ship",
    "road",
    "park",
    "lake",
    "shop",
    "barn",
    "mill",
    "tent",
    "pier",
]
STORM, CALM = "a violent storm wrecks the {}", "a sunny picnic near the {}"


def write(file, rows):
    with file.open("w", newline="") as out:
        writer = csv.DictWriter(out, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return file


def split(i):
    return "train" if i < 8 else "val" if i < 11 else "test"


@pytest.fixture(scope="module", autouse=True)
def _two_folds():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("memetag.trainer.fit.memetag._FOLDS", 2)  # for speed
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    memes, others = [], []
    for i, thing in enumerate(THINGS):
        for harmful, caption in enumerate([CALM, STORM]):
            name = f"{thing}{harmful}.jpg"
            (folder / name).write_bytes(draw_meme(caption.format(thing), seed=i))
            target = ["animal", "place"][i > 1] if harmful else ""
            row = {"image": name, "label": harmful, "meme": 1, "target": target}
            memes.append(row | {"split": split(i)})
        (folder / f"{thing}.png").write_bytes(encode(card(f"Invoice {i}: one {thing}", (400, 200))))
        others.append({"image": f"{thing}.png", "meme": 0, "split": split(i)})
    write(folder / "memes.csv", memes)
    write(folder / "others.csv", others)
    return folder


@pytest.fixture(scope="module")
def settings(tmp_path_factory, cache_dir):
    """A store of its own, with the converted models shared."""
    cache, shared = tmp_path_factory.mktemp("cache"), cache_dir / "converted"
    shared.mkdir(parents=True, exist_ok=True)
    (cache / "converted").symlink_to(shared)
    (cache / "words.txt").write_text("\n".join([*THINGS, "storm", "picnic"]))
    return TrainSettings(cache_dir=cache, vocabulary=cache / "words.txt", shared_width=128)


@pytest.fixture(scope="module")
def bundle(data, settings, tmp_path_factory):
    out = tmp_path_factory.mktemp("bundles") / "storms"
    train([data], out, None, settings, progress)
    return out


def test_the_bundle_judges_memes_that_it_has_not_seen(bundle):
    images = [draw_meme(caption.format("zoo"), seed=99) for caption in (STORM, CALM)]
    images.append(encode(card("Invoice 99: one zoo", (400, 200))))
    storm, calm, invoice = memetag.Moderator.load(bundle).moderate(images)
    assert (storm.decision, storm.labels) == ("review", {"target": "place"})
    assert calm.decision == "allow"
    assert invoice.is_meme is False
    assert storm.model.startswith("storms-")


def test_a_second_run_reads_no_image_again_and_gives_the_same_bundle(
    data, settings, bundle, tmp_path, monkeypatch
):
    monkeypatch.setattr(Ocr, "read", lambda *_: pytest.fail("an image was read again"))
    again = train([data], tmp_path / "storms", None, settings, progress)
    assert again.digest == Bundle.open(bundle).digest


def test_a_bundle_of_format_1_is_refreshed_from_one_meme_and_then_from_more(
    data, settings, stored, tmp_path
):
    base = Bundle.open(stored / "registry" / "bundles" / "tiny-80f5f6")
    one = write(tmp_path / "one.csv", [{"image": data / "dog1.jpg", "label": 1}])
    first = train([one], tmp_path / "first", base, settings, progress)
    train([data / "memes.csv"], tmp_path / "second", first, settings, progress)
    second = Bundle.open(tmp_path / "second")
    assert second.files.items() >= base.files.items()
    assert second.manifest.thresholds == base.manifest.thresholds

    def gap(bundle):
        runtime, judge = Runtime.choose(settings), Judge.of(bundle, ModelSettings())
        jobs = [Job(content=Content(image=(data / f"dog{n}.jpg").read_bytes())) for n in (0, 1)]
        found = (o.assessment for o in Pipeline(bundle, runtime, judge, 1).assess(jobs))
        calm, storm = ((each.scores | each.gated_out)["harmful"] for each in found)
        return storm - calm

    assert gap(second) > gap(base) + 0.1


def test_a_tag_that_needs_quick_gelu_is_trained_with_it(data, settings, bundle, tmp_path):
    plain = settings.model_copy(update={"encoder": "ViT-B-32/openai", "shared_width": 16})
    new = train([data / "memes.csv"], tmp_path / "new", Bundle.open(bundle), plain, progress)
    assert {spec.options["encoder"] for spec in new.manifest.detectors} == {
        "ViT-B-32-quickgelu/openai"
    }


def test_only_memes_pay_for_a_second_encoder(data, settings, bundle, tmp_path, monkeypatch):
    # The same download under another activation, as a bundle of 0.2.0 may have it.
    monkeypatch.setattr("memetag.trainer.afresh.as_pretrained", lambda name: name)
    other = settings.model_copy(update={"encoder": "ViT-B-32/openai"})
    train([data / "memes.csv"], tmp_path / "two", Bundle.open(bundle), other, progress)
    pipeline = Pipeline.load(ModelSettings(model=tmp_path / "two"))
    jobs = [Job(content=Content(image=(data / n).read_bytes())) for n in ("pier1.jpg", "pier.png")]
    meme, invoice = pipeline.assess(jobs)
    assert [len(o.features.frames[0].vectors) for o in (meme, invoice)] == [4, 2]
    assert meme.assessment.scores["harmful"] > 0.5


def test_missing_gate_data_names_the_way_out(data, settings, tmp_path):
    with pytest.raises(DataError, match="--from default"):
        train([data / "memes.csv"], tmp_path / "new", None, settings, progress)


def test_eval_writes_its_figures_and_a_page_where_names_stay_text(
    cli, data, settings, bundle, tmp_path
):
    shutil.copy(data / "pier1.jpg", tmp_path / "<b>.jpg")
    wrong = write(tmp_path / "wrong.csv", [{"image": "<b>.jpg", "label": 0, "source": "<i>"}])
    flags = ("--model", bundle, "--out", tmp_path, "--cache-dir", settings.cache_dir)
    result = cli("eval", data, wrong, *flags)
    figures = json.loads((tmp_path / "eval.json").read_text())
    assert figures["pipeline"]["memes"]["rows"] == 6
    assert figures["pipeline"]["memes"]["metrics"]["auroc"]["value"] == 1
    assert figures["pipeline"]["<i>"]["confusion"] == [[0, 1], [0, 0]]
    assert figures["gate"]["(all)"]["rows"] == 9
    assert "GATE" in result.stdout
    page = (tmp_path / "report.html").read_text()
    assert "&lt;i&gt;: &lt;b&gt;.jpg" in page
    assert "<b>" not in page
