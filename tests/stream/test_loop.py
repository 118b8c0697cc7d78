"""From a moderator's decision to a better model and back, on real servers with the real models."""

import hashlib
import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from kafka_rig import Rig, until
from PIL import Image

from memetag.samples import draw_meme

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
]


def smaller(image):
    picture, file = Image.open(io.BytesIO(image)), io.BytesIO()
    picture.resize((picture.width * 3 // 4, picture.height * 3 // 4)).save(file, "JPEG", quality=55)
    return file.getvalue()


def distance(one, other):
    return (int(one["pdq"], 16) ^ int(other["pdq"], 16)).bit_count()


@pytest.mark.timeout(1200)
def test_the_whole_loop(stack, run_memetag, cache_dir, tmp_path):
    registry, uploads, own_cache = (tmp_path / name for name in ("registry", "uploads", "cache"))
    for folder in (registry, uploads, own_cache):
        folder.mkdir()
    (cache_dir / "converted").mkdir(parents=True, exist_ok=True)
    (own_cache / "converted").symlink_to(cache_dir / "converted")

    def memetag(*arguments):
        result = run_memetag(*arguments, MEMETAG_REGISTRY=registry, MEMETAG_CACHE_DIR=own_cache)
        assert result.returncode == 0, result.stderr
        return result.stdout

    with Rig(stack) as rig, ThreadPoolExecutor(1) as beside:
        worker = rig.worker(registry=registry, batch_timeout=600).ready()

        # A meme is allowed, until a moderator blocks it. That covers a copy, and no other caption.
        meme = draw_meme("storm time", seed=41)
        first = rig.judge(meme)
        assert (first["decision"], first["match"]) == ("allow", None)
        rig.feedback(sha256=first["sha256"], decision="block", moderator="m-1")
        until(lambda: worker.metric("memetag_feedback_total", result="applied"))
        assert rig.judge(meme)["match"]["kind"] == "exact"
        copy, other = rig.judge(smaller(meme)), rig.judge(draw_meme("sunny days", seed=41))
        assert (copy["decision"], copy["match"]["entry"]) == ("block", first["sha256"])
        assert distance(first, other) <= 31  # so only the words tell them apart
        assert (other["decision"], other["match"]) == ("allow", None)

        # More decisions, and a model trained on them.
        images = [meme]
        for seed, thing in enumerate(THINGS, 100):
            for words, decision in [("storm wrecks the", "block"), ("picnic near the", "allow")]:
                images.append(draw_meme(f"{words} {thing}", seed=seed))
                rig.feedback(sha256=hashlib.sha256(images[-1]).hexdigest(), decision=decision)
        for n, image in enumerate(images):
            (uploads / f"{n}.jpg").write_bytes(image)
        until(lambda: worker.metric("memetag_bank_entries") == len(images))
        feedback, trained = tmp_path / "feedback.jsonl", tmp_path / "trained"
        feedback.write_text(memetag("bank", "export", *rig.flags()))
        learning = ["--from", "default", "--epochs", "20", "--out", trained]
        new = memetag("train", feedback, "--images", uploads, *learning).split()[0]

        # It is promoted and rolled back under a load of memes that the bank does not know.
        traffic = [
            draw_meme(f"{words} the tent", seed=7) for words in ("storm wrecks", "picnic near")
        ]
        numbers, ids, unseen = itertools.count(), [], {}

        def under_load(model, *command):
            running = beside.submit(memetag, "models", *command)

            def step():
                for n in itertools.islice(numbers, 20):
                    ids.append(f"load-{n}")
                    rig.post(ids[-1], traffic[n % 2])
                if running.done():  # the swap is near, so keep the models at work
                    id = f"unseen-{len(unseen)}"
                    unseen[id] = draw_meme(f"a walk on day {len(unseen)}", seed=200 + len(unseen))
                    rig.post(id, unseen[id])
                    rig.wait(id)
                changed = rig.wait(ids[-1])[0]["model"] == model
                return running.done() and running.result() and changed

            until(step, 600)

        under_load(new, "promote", trained, "--force")
        storm, picnic = (rig.judge(image) for image in traffic)
        assert storm["scores"]["harmful"] > 0.5 > picnic["scores"]["harmful"]
        assert rig.judge(smaller(meme))["decision"] == "block"
        assert sum(process.memory_info().rss for process in worker.family()) < 2.5e9
        under_load(first["model"], "rollback")

        verdicts = rig.wait(*ids)
        assert all(len(rig.verdicts()[id]) == 1 for id in [*ids, *unseen])
        assert all(rig.judge(image)["cached"] for image in unseen.values())
        scores = {(v["model"], v["sha256"], v["scores"]["harmful"]) for v in verdicts}
        assert len(scores) == len({score for *_, score in scores}) == 4  # 2 bundles, 2 images
        encoded = worker.metric("memetag_stage_seconds_count", stage="encode_image")
        assert unseen and encoded == 3 + 2 + len(unseen)
        assert worker.metric("memetag_model_restarts_total") == 0
        assert rig.all_records("dead_letters") == []
