"""A whole bundle and its refreshes, on a tiny random BERT and stand-ins for CLIP and OCR."""

import json
import random
import zlib
from collections import Counter
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import torch
from opinion_rig import Endpoint
from PIL import Image
from scipy.special import logit
from words import word_tokenizer

import memetag
from memetag.cli.output import progress
from memetag.models.bundles.bundle import Bundle
from memetag.models.bundles.registry import Registry
from memetag.models.captions import Caption
from memetag.models.encoders.clip import Clip
from memetag.models.encoders.encoder import PictureEncoder, TextEncoder
from memetag.models.errors import DataError
from memetag.models.ocr.reader import Ocr
from memetag.models.pipeline import Pipeline
from memetag.models.settings import ModelSettings
from memetag.trainer.data.datasets import read_datasets
from memetag.trainer.data.opinions import SOURCE
from memetag.trainer.evaluate.promotion import promote
from memetag.trainer.fit import tuning
from memetag.trainer.settings import TrainSettings
from memetag.trainer.train import train

THINGS = ["dog", "cat", "bus", "farm", "ship", "road", "park", "lake"]
LABELS = {"vermin": "hate", "stabbed": "violence", "ugly": "harassment"}
SCORES = {"vermin": "hate_speech", "stabbed": "violence", "ugly": "harassment"}
KIND = ["sunny", "lovely", "quiet"]
NEW = "stormy"  # a word that only feedback has
WIDTH = 48


def unit(vector):
    return vector / np.linalg.norm(vector)


def stand_in_clip(name, runtime):
    def words(ids):
        return unit(sum(np.random.default_rng(n).normal(size=WIDTH) for n in ids))

    picture = PictureEncoder(
        fingerprint="pixels", side=4, network=lambda xs: [unit(x.ravel() - 127.5) for x in xs]
    )
    text = TextEncoder(
        fingerprint="words",
        tokenise=lambda text: [np.array([zlib.crc32(word) for word in text.encode().split()])],
        network=lambda texts: [words(ids) for ids in texts],
        seconds_for_each_token=0,
    )
    return Clip(name=name, picture=picture, _text=lambda: text)


def tiny_bert():
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    return BertModel(BertConfig(vocab_size=32, num_hidden_layers=1, **sizes))


class World:
    """Draws rows. A meme's picture is reddish noise, and any other's is bluish."""

    def __init__(self, folder):
        self.folder, self.rng = folder, random.Random(0)
        self.settings = TrainSettings(
            cache_dir=folder / "cache",
            device="cpu",
            keywords="column",
            shared_width=128,
            epochs=25,
            text_model=str(folder / "bert"),
            text_learning_rate=0.02,
            text_epochs=5,
        )

    def text(self, word):
        first, second = self.rng.sample(THINGS, 2)
        return f"the {first} and the {second} are {word}"

    def image(self, word, *, meme=True):
        seed = self.rng.getrandbits(32)
        pixels = np.random.default_rng(seed).integers(0, 128, (4, 4, 3), np.uint8)
        pixels[..., 0 if meme else 2] += 127
        Image.fromarray(pixels).resize((32, 32)).save(file := self.folder / f"{seed}.png")
        return {"image": str(file), "overlay_text": self.text(word)}

    def write(self, name, rows):
        (file := self.folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return file

    def train(self, name, data, base=None, **changes):
        """With a base, and no changes, it is a refresh."""
        own = {"text_model": TrainSettings().text_model} if base else {}
        settings = self.settings.model_copy(update=own | changes)
        train(data, self.folder / name, base and Bundle.open(base), settings, progress)
        return self.folder / name

    def pipeline(self, bundle):
        return Pipeline.load(ModelSettings(model=bundle, **self.runtime))

    def judge(self, bundle, rows):
        posts = [memetag.Post(row["image"], overlay_text=row["overlay_text"]) for row in rows]
        return memetag.Moderator(self.pipeline(bundle)).moderate(posts)

    @property
    def runtime(self):
        return self.settings.model_dump(include={"cache_dir", "device"})


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("world"))
    tiny_bert().save_pretrained(world.folder / "bert")
    tokenizer = word_tokenizer(["the", "and", "are", NEW, *THINGS, *LABELS, *KIND])
    tokenizer.save(str(world.folder / "bert" / "tokenizer.json"))

    texts, memes = [], []
    for word, _ in product([*LABELS, *KIND], range(50)):
        texts.append({"text": world.text(word), "label": "none"})
        if word in LABELS:
            texts[-1] |= {"label": LABELS[word]} | {n: int(w == word) for w, n in SCORES.items()}
    for word, n in product([*LABELS, *KIND], range(20)):
        labels = {"label": LABELS.get(word, "none"), "group": "race", "meme": 1}
        memes.append(world.image(word) | labels | {"keywords": f"{word}, thing {n}"})
    others = [world.image(word, meme=False) | {"meme": 0} for word in KIND * 8]
    world.texts, world.memes = world.write("texts", texts), world.write("memes", memes)
    world.others = world.write("others", others)
    splits = ["train", "train", "test"] * 100
    world.warm_up = world.write(
        "corpus", [t | {"split": s} for t, s in zip(texts, splits, strict=True)]
    )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Clip, "load", stand_in_clip)
        patch.setattr("memetag.models.bank.embedding.ENCODER", "")  # it projects the real CLIP
        patch.setattr(Ocr, "load", lambda _: Ocr(SimpleNamespace(fingerprint="none")))
        patch.setattr("memetag.trainer.fit.fitting._FEWEST_STEPS", 0)  # for speed
        patch.setattr("memetag.trainer.fit.memetag._FOLDS", 2)
        yield world


@pytest.fixture(scope="module")
def base(world):
    return world.train("base", [world.texts, world.memes, world.others], warm_up=[world.warm_up])


def specs(bundle):
    return {spec.name: spec for spec in Bundle.open(bundle).manifest.detectors}


def test_each_text_score_learns_its_own_harm(world, base):
    verdicts = world.judge(base, [world.image(word) for word in [*SCORES, *KIND]])
    flags = [set(verdict.reasons) - {"harmful"} for verdict in verdicts]
    assert flags == [*({score} for score in SCORES.values()), set(), set(), set()]
    assert specs(base)["text"].options["languages"] == ["en"]


def test_the_warm_up_is_a_stage_of_its_own_and_leaves_out_test_rows(world, base):
    splits = Counter(example.split for example in read_datasets([world.warm_up]))
    assert specs(base)["text"].trained_on["corpus"] == splits["train"] < splits.total()
    assert len(list((world.settings.cache_dir / "checkpoints").iterdir())) == 2


def test_the_gate_and_memetag_learn_on_the_text_models_vectors(world, base):
    rows = [world.image("vermin"), world.image("sunny"), world.image("sunny", meme=False)]
    hate, kind, other = world.judge(base, rows)
    assert [verdict.is_meme for verdict in (hate, kind, other)] == [True, True, False]
    assert ("harmful" in hate.reasons, kind.decision) == (True, "allow")
    [layers] = base.glob("*.onnx")
    assert all(layers.name in spec.files for spec in specs(base).values())


def test_only_flagged_hate_has_a_group_and_no_word_is_guessed_as_a_tag(world, base):
    words = ["vermin", "stabbed", "sunny"] * 3
    verdicts = world.judge(base, [world.image(word) for word in words])
    assert [verdict.labels for verdict in verdicts] == [{"group": "race"}, {}, {}] * 3
    assert all(set(v.tags) <= {word} for v, word in zip(verdicts, words, strict=True))
    assert any(verdict.tags for verdict in verdicts)


def test_a_new_kind_of_gate_is_trained_on_the_text_model_that_is_kept(world, base):
    unlabelled = [world.image(word) | {"meme": 1} for word in KIND * 8]
    new = world.train("cca", [world.write("plain", unlabelled), world.others], base, gate="cca")
    verdicts = world.judge(new, [world.image("sunny", meme=meme) for meme in (True, False)])
    assert [verdict.is_meme for verdict in verdicts] == [True, False]
    assert specs(new) | {"gate": None} == specs(base) | {"gate": None}
    assert specs(new)["gate"].options["text_width"] == 32


def test_a_text_model_that_is_trained_again_resumes_and_sets_only_its_own_thresholds(
    world, base, caplog
):
    same = {"warm_up": [world.warm_up], "text_model": world.settings.text_model}
    with caplog.at_level("INFO", "memetag"):
        new = world.train("texts", [world.texts], base, **same)
    assert caplog.text.count("resumes") == 1  # from its last stage
    assert specs(new) | {"text": None} == specs(base) | {"text": None}
    assert Bundle.open(new).files == Bundle.open(base).files


def test_tuning_that_is_stopped_ends_as_if_it_was_not(tmp_path, monkeypatch):
    batches = [[(torch.tensor([2, n, 3]), torch.tensor([n % 2.0]))] for n in range(4, 10)]

    def tuned(name):
        model = tuning.TextClassifier(tiny_bert(), 1)
        tuning.tune(model, batches, tmp_path / name, 0.01, progress)
        return model.state_dict()

    def save_and_stop(file, model, adam, step, save=tuning._save):
        save(file, model, adam, step)
        if step == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tuning, "_CHECKPOINT_SECONDS", -1)
        patch.setattr(tuning, "_save", save_and_stop)
        tuned("stopped")
    whole = tuned("whole")
    batches[:3] = [None] * 3  # these must not be trained on again
    torch.testing.assert_close(tuned("stopped"), whole)


def feedback(world, name, word, label, count=30):
    return world.write(name, [world.image(word) | {"label": label} for _ in range(count)])


@pytest.fixture(scope="module")
def refreshed(world, base):
    """Moderators clear what the model took for harassment."""
    return world.train("refreshed", [feedback(world, "cleared", "ugly", "harmless", 100)], base)


def logits(world, bundle, rows):
    verdicts = world.judge(bundle, rows)
    return {n: logit(np.mean([v.scores[n] for v in verdicts])) for n, _ in verdicts[0].scores}


def test_harmless_feedback_lowers_every_score_that_flagged_it(world, base, refreshed):
    rows = [world.image("ugly") for _ in range(5)]
    before, after = (logits(world, bundle, rows) for bundle in (base, refreshed))
    assert after["harmful"] < before["harmful"] - 1
    assert after["harassment"] < before["harassment"] - 1


def test_a_refresh_keeps_weights_thresholds_and_unrelated_decisions(world, base, refreshed):
    old, new = Bundle.open(base), Bundle.open(refreshed)
    changed = {name for name, data in new.files.items() if data != old.files.get(name)}
    assert {name.split(".")[1] for name in changed} == {"correction", "memory"}
    assert new.manifest.thresholds == old.manifest.thresholds
    rows = [world.image(word) for word in ["vermin", "stabbed", *KIND] * 2]
    before, after = (world.judge(bundle, rows) for bundle in (base, refreshed))
    assert [v.decision for v in after] == [v.decision for v in before]
    assert [v.risk for v in after] == pytest.approx([v.risk for v in before], abs=0.15)


def test_a_second_refresh_learns_a_new_harm_from_words_and_keeps_the_first(world, base, refreshed):
    texts = world.write("reported", [{"text": world.text(NEW), "label": 1} for _ in range(100)])
    twice = world.train("twice", [texts], refreshed)
    text = world.text(NEW)
    before, after = (world.pipeline(b).assess_words(text).scores for b in (refreshed, twice))
    assert max(logit(after[name]) - logit(before[name]) for name in SCORES.values()) > 0.5
    rows = [world.image("ugly") for _ in range(5)]
    assert logits(world, twice, rows)["harassment"] < logits(world, base, rows)["harassment"] - 1


def test_a_refresh_learns_from_stored_second_opinions_and_says_so(world, base, tmp_path):
    rows = [world.image("quiet") for _ in range(60)]
    posts = [memetag.Post(row["image"], overlay_text=row["overlay_text"]) for row in rows]
    with Endpoint(lambda asked: asked.opine(0.95)) as endpoint:
        given = endpoint.settings | world.runtime | {"second_opinion_share": 1}
        verdicts = memetag.Moderator.load(base, **given).moderate(posts)
    stored = world.write("verdicts", [verdict.model_dump(mode="json") for verdict in verdicts])
    settings, out = TrainSettings(**world.runtime), tmp_path / "taught"
    train([stored], out, Bundle.open(base), settings, progress, [world.folder])
    unseen = [world.image("quiet") for _ in range(5)]
    assert logits(world, out, unseen)["harmful"] > logits(world, base, unseen)["harmful"] + 1
    assert specs(out)["memetag"].trained_on[SOURCE] == len(endpoint.asked)
    assert any("model-labelled" in card.read_text() for card in out.glob("*.md"))


def test_afresh_drops_the_correction_of_the_part_that_it_trains(world, refreshed):
    out = world.train("afresh", [world.memes], refreshed, afresh=True, epochs=1, linear_weight=0)
    new, bundle = specs(out), Bundle.open(out)
    assert list(new["memetag"].trained_on) == ["memes"]
    assert not safetensors.numpy.load(bundle.files[new["memetag"].correction])["weight"].any()
    assert new["text"] == specs(refreshed)["text"]


def test_the_ordinary_sources_alone_set_the_thresholds(world, base):
    data = [feedback(world, "rough", "ugly", 0, 4), feedback(world, "gentle", "sunny", 0, 4)]

    def threshold(sources):
        new = world.train("ordinary", data, base, ordinary=sources, false_positive_rate=0.01)
        return Bundle.open(new).manifest.thresholds["harassment"]

    assert threshold("gentle") < threshold(" gentle, rough")
    with pytest.raises(DataError, match=r"names ruogh, but .* gentle, rough"):
        threshold("gentle,ruogh")


def test_captions_get_a_calibration_from_the_typed_sources(world, base):
    banter = [{"text": world.text("ugly"), "label": 0, "split": "val"} for _ in range(8)]
    data = [feedback(world, "gentle", "sunny", 0, 4), world.write("banter", banter)]
    pipeline = world.pipeline(world.train("typed", data, base, typed="banter"))
    words, limit = banter[0]["text"], pipeline.judge.policy.review["harassment"]
    assert pipeline.assess_words(words).scores["harassment"] >= limit
    assert pipeline.result(Caption(text=words)).scores["harassment"] < limit
    with pytest.raises(DataError, match=r"--typed names gentle, but .* banter"):
        world.train("typed", data, base, typed="gentle")


def test_a_refresh_with_nothing_to_learn_says_so(world, base):
    held_out = world.write("test", [{"text": "the dog", "label": 1}])
    with pytest.raises(DataError, match="No training row"):
        world.train("nothing", [held_out], base)


def test_a_registry_takes_a_refresh_and_sees_that_it_judges_pictures_differently(
    world, base, tmp_path
):
    """The two differ only in their corrections."""
    first, second = (
        world.train(f"by-{word}", [feedback(world, "few", word, 0, 2)], base)
        for word in ("ugly", "vermin")
    )
    registry, settings = Registry(tmp_path), ModelSettings(**world.runtime)
    promote(registry, first, [], settings, progress, force=True)
    assert registry.current() == Bundle.open(first)
    with pytest.raises(DataError, match="judges pictures differently"):
        promote(registry, second, read_datasets([world.texts])[::40], settings, progress)
