"""Second opinions in `scan`, `Moderator`, `eval` and `train`."""

import csv
import hashlib
import io
import json
import threading

import pytest
from opinion_rig import Endpoint, by_words
from PIL import Image

from memetag import Moderator, Post
from memetag.models.errors import DataError, SetupError
from memetag.trainer.data.database import forget
from memetag.trainer.data.datasets import read_datasets
from memetag.trainer.data.opinions import SOURCE


def picture(folder, red):
    """The toy bundle's risk rises with `red`, and it flags from 60."""
    Image.new("RGB", (32, 32), (red, 0, 0)).save(folder / f"{red}.png")
    return folder / f"{red}.png"


def sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def test_later_posts_are_judged_while_one_waits_and_the_order_is_kept(toy, tmp_path):
    all_read = threading.Event()

    def posts():
        yield Post(picture(tmp_path, 1), overlay_text="coded")
        yield from (picture(tmp_path, red) for red in range(100, 200))
        all_read.set()

    with Endpoint(lambda asked: all_read.wait() and by_words(asked)) as endpoint:
        given = endpoint.settings | {"second_opinion_timeout": 60, "threads": 1}
        moderator = Moderator.load(toy("a"), **given)
        first, *rest = moderator.moderate(posts())
        (again,) = moderator.moderate([Post(picture(tmp_path, 1), overlay_text="coded")])
    assert (first.reasons, first.explanation) == (["second_opinion"], "It is so.")
    assert [verdict.id for verdict in rest] == [str(tmp_path / f"{n}.png") for n in range(100, 200)]
    assert (again.decision, len(endpoint.asked)) == ("review", 1)


def test_scan_shows_the_sentence_as_text_or_says_that_there_is_none(toy, cli, tmp_path):
    with Endpoint(lambda asked: asked.opine(0.9, "=1+1")) as endpoint:
        scan = ["scan", picture(tmp_path, 1), "--model", toy("a"), *endpoint.flags()]
        assert "(second_opinion) =1+1" in cli(*scan).stdout
        (row,) = csv.DictReader(io.StringIO(cli(*scan, "--format=csv").stdout))
        assert (row["second_opinion"], row["opinion"], row["explanation"]) == (
            "0.9",
            "answered",
            "'=1+1",
        )
    failed = cli(*scan)
    assert failed.exit_code == 0
    assert failed.stdout.splitlines()[1].startswith("allow")
    assert "(no second opinion: unavailable)" in failed.stdout


@pytest.fixture
def labelled(tmp_path):
    """Of 20 harmless rows one is flagged, and the large model is wrong on the next highest.

    Of 4 harmful rows one is flagged, and the others are above 95%, 80% and none of the harmless.
    """
    rows = [(red, 0, "kind") for red in range(2, 38, 2)] + [(38, 0, "coded"), (90, 0, "kind")]
    rows += [(red, 1, "coded") for red in (1, 33, 45, 99)]
    lines = [f"{picture(tmp_path, red).name},{label},{words}" for red, label, words in rows]
    (tmp_path / "rows.csv").write_text("\n".join(["image,label,overlay_text", *lines]))
    return tmp_path / "rows.csv"


@pytest.fixture
def shares(toy, cli, labelled, tmp_path):
    # The words' scores are all equal, and must lie below the picture's.
    bundle = toy("a", words=0.99)

    def run(*flags):
        cli(
            "eval",
            labelled,
            "--model",
            bundle,
            "--prevalence=1%",
            "--out",
            tmp_path / "out",
            *flags,
        )
        found = json.loads((tmp_path / "out/eval.json").read_text())["second_opinion"]
        return {row.pop("share"): row for row in found}

    return run


def test_eval_measures_each_share_and_sends_only_the_chosen_one(shares, tmp_path):
    def figures(row):
        return [row[name] for name in ("requests", "reached", "recall", "false_positive_rate")]

    replies = [by_words, lambda asked: asked.reply(503)]
    with Endpoint(lambda asked: (replies.pop(0) if replies else by_words)(asked)) as endpoint:
        flags = [*endpoint.flags(), "--second-opinion-share=0.2"]
        found = shares(*flags)
        assert figures(found[None]) == [0, 0.25, 0.25, 0.05]
        assert figures(found[0.05]) == [2, 0.5, 0.5, 0.1]
        assert figures(found[0.2]) == [6, 0.75, 0.75, 0.1]
        assert figures(found[1]) == [22, 1, None, None]
        assert found[0.2]["requests_per_10_000_posts"] == pytest.approx(100 * 0.5 + 9900 * 0.2)
        assert (found[0.2]["unanswered"], len(endpoint.asked)) == (0, 7)  # one was asked again
        assert "Second opinions" in (tmp_path / "out/report.html").read_text()

        assert shares(*flags) == found
        forget(tmp_path / "cache", sha256(tmp_path / "45.png"))
        assert shares(*flags) == found
        assert len(endpoint.asked) == 8


def test_eval_shows_the_reach_with_no_endpoint_and_stops_at_a_broken_one(shares):
    assert shares() == {}
    found = shares("--second-opinion-share=0.2")[0.2]
    assert (found["reached"], found["recall"]) == (0.75, None)
    with (
        Endpoint(lambda asked: asked.reply(404)) as endpoint,
        pytest.raises(SetupError, match="404"),
    ):
        shares(*endpoint.flags())
    assert len(endpoint.asked) == 1


def test_sure_answers_are_model_labelled_rows_and_a_persons_label_wins(toy, tmp_path):
    (images := tmp_path / "pictures").mkdir()
    chances = {"1": 0.9, "2": 0.1, "3": 0.6, "4": 0.9, "5": 0.9, "6": 0.9}
    files = {name: picture(images, int(name)) for name in chances}
    with Endpoint(lambda a: a.opine(chances[a.post["words_in_picture"]])) as endpoint:
        moderator = Moderator.load(toy("a"), **endpoint.settings, second_opinion_share=1)
        verdicts = moderator.moderate(
            Post(file, overlay_text=name, caption="typed" if name == "6" else None)
            for name, file in files.items()
        )
    stored, feedback, table = (tmp_path / name for name in ("v.jsonl", "f.jsonl", "t.csv"))
    stored.write_text("\n".join(verdict.model_dump_json() for verdict in verdicts))
    feedback.write_text(json.dumps({"sha256": sha256(files["4"]), "decision": "allow"}))
    table.write_text("image,label\npictures/5.png,0\n")

    rows = read_datasets([stored, feedback, table], [images])
    assert sorted((row.image.stem, row.harmful, row.source) for row in rows) == [
        ("1", True, SOURCE),
        ("2", False, SOURCE),
        ("4", False, "feedback"),
        ("5", False, "t"),
    ]
    assert {row.split for row in rows if row.source == SOURCE} == {"train"}
    with pytest.raises(DataError, match="--images"):
        read_datasets([stored])
    stored.write_text(verdicts[2].model_dump_json())
    with pytest.raises(DataError, match="no sure second opinion"):
        read_datasets([stored], [images])
