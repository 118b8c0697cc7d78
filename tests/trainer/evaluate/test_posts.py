"""Tables of whole posts, and `scan` on the same posts."""

import json
from contextlib import nullcontext

import pytest

from memetag.models.bundles.bundle import Bundle
from memetag.models.errors import DataError
from memetag.models.runtime.device import Runtime
from memetag.models.settings import ModelSettings
from memetag.trainer.data.datasets import read_datasets
from memetag.trainer.data.samples import Sampler
from memetag.trainer.evaluate.posts import training_rows

CSV = """images,caption,label
green.png|red.png,hello,1
green.png,kill them,1
"green.png, green.png",hello,0
,buy now,1
"""
JSONL = [
    {"images": ["green.png", {"image": "red.png"}], "caption": "hello", "label": 1},
    {"image": "green.png", "caption": "kill them", "label": 1},
    {"images": ["green.png", "green.png"], "caption": "hello", "label": 0},
    {"images": [], "caption": "buy now", "label": 1},
]


@pytest.fixture(params=["csv", "jsonl"])
def posts(request, colours):
    file = colours.with_name(f"posts.{request.param}")
    file.write_text(CSV if request.param == "csv" else "\n".join(map(json.dumps, JSONL)))
    return file


def test_eval_gives_each_post_one_decision(toy, posts, cli, tmp_path):
    cli("eval", posts, "--model", toy("a"), "--out", tmp_path / "out")
    figures = json.loads((tmp_path / "out" / "eval.json").read_text())
    assert figures["pipeline"]["posts"]["confusion"] == [[1, 0], [0, 2]]
    assert figures["texts"]["posts"]["confusion"] == [[0, 0], [0, 1]]


def trained_on(table, bundle):
    runtime = Runtime.choose(ModelSettings(device="cpu"))
    sampler = Sampler.load(runtime, lambda *_: nullcontext(lambda: None))
    rows = training_rows(read_datasets([table]), Bundle.open(bundle), sampler)
    return {(row.image.name if row.image else row.text, row.harmful) for row in rows}


def test_a_harmful_post_with_an_unreadable_part_teaches_nothing(toy, colours):
    colours.with_name("broken.png").write_bytes(b"no picture")
    table = colours.with_name("posts.csv")
    table.write_text("images,label\ngreen.png|broken.png,1\ngreen.png|red.png,1\n")
    assert trained_on(table, toy("a")) == {("red.png", True)}


def test_a_harmful_post_teaches_nothing_of_its_harmless_parts(toy, posts):
    assert trained_on(posts, toy("a")) == {
        ("red.png", True),
        ("kill them", True),
        ("buy now", True),
        ("green.png", False),
        ("hello", False),
    }


def test_a_sentence_across_caption_and_picture_is_trained_on_whole(toy, colours):
    table = colours.with_name("posts.csv")
    table.write_text("image,overlay_text,caption,label\ngreen.png,them all.,get rid of,1\n")
    assert trained_on(table, toy("a", violence="rid of them")) == {("get rid of them all", True)}


def test_posts_whose_images_are_elsewhere_are_refused(posts):
    for image in posts.parent.glob("*.png"):
        image.unlink()
    posts.write_text(posts.read_text().replace('"image": "green.png"', '"images": ["green.png"]'))
    with pytest.raises(DataError, match=r"'green\.png' is missing"):
        read_datasets([posts])


def test_scan_makes_one_post_of_files_and_a_caption(toy, colours, cli):
    green, red, model = colours.with_name("green.png"), colours.with_name("red.png"), toy("a")
    _, row = cli("scan", green, red, "--together", "--model", model).stdout.splitlines()
    assert row.startswith("review") and "(gore in part 1)" in row
    rows = cli("scan", green, green, "--caption=kill", "--model", model).stdout.splitlines()[1:]
    assert ["(violence in the caption) kill" in row for row in rows] == [True, True]


def test_a_decision_on_a_caption_alone_is_a_row_to_train_on(toy, cli, tmp_path):
    verdict = json.loads(
        cli("scan", "--caption=kill", "--format=jsonl", "--model", toy("a")).stdout
    )
    (file := tmp_path / "decisions.jsonl").write_text(
        json.dumps(verdict | {"decision": "allow", "moderator": "m"})
    )
    assert [(e.image, e.caption, e.harmful) for e in read_datasets([file])] == [
        (None, "kill", False)
    ]
