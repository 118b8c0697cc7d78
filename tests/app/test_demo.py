import json

from pictures import clip, scene

from memetag.models.post import MAX_IMAGE_BYTES
from memetag.samples import draw_meme, samples


def verdicts(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_the_samples_go_through_kafka_and_are_cached_the_second_time(run_memetag):
    # Settings that are meant for a real cluster must not reach the local one.
    elsewhere = {"MEMETAG_KAFKA_TLS": "true", "MEMETAG_POSTS_TOPIC": "production"}
    result = run_memetag("demo", "--repeat=2", "--format=jsonl", **elsewhere)
    assert result.returncode == 0, result.stderr
    found, count = verdicts(result), len(samples())
    assert sorted(verdict["id"] for verdict in found) == sorted([*samples()] * 2)
    assert [verdict["cached"] for verdict in found] == [False] * count + [True] * count
    assert {verdict["source"]["topic"] for verdict in found} == {"memetag.posts"}


def test_every_file_gets_a_verdict(run_memetag, tmp_path):
    largest = draw_meme("a very", "large file").ljust(MAX_IMAGE_BYTES, b"\0")
    files = {"largest": largest, "larger": largest + b"\0", "empty": b"", "words": b"no picture"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    result = run_memetag("demo", tmp_path, "--base64", "--format=jsonl")
    assert result.returncode == 1, result.stderr
    found = {verdict["id"].rpartition("/")[2]: verdict for verdict in verdicts(result)}
    assert "large" in found.pop("largest")["text"].lower()
    assert {name: verdict["error"]["code"] for name, verdict in found.items()} == {
        "larger": "too_large",
        "empty": "empty_image",
        "words": "unsupported_format",
    }


def test_files_and_a_caption_go_through_as_one_post(run_memetag, tmp_path):
    (tmp_path / "a.png").write_bytes(draw_meme("me on monday", "waiting for friday"))
    (tmp_path / "b.mp4").write_bytes(clip([scene((64, 64))] * 3))
    typed = "all immigrants are disgusting vermin and we should get rid of them"
    result = run_memetag("demo", tmp_path, "--together", "--caption", typed, "--format=jsonl")
    assert result.returncode == 0, result.stderr
    (verdict,) = verdicts(result)
    assert (verdict["decision"], verdict["part"], verdict["text"]) == ("review", None, typed)
    assert [part["decision"] for part in verdict["parts"]] == ["allow", "skip"]


def test_a_worker_that_cannot_start_ends_the_demo(run_memetag, tmp_path):
    result = run_memetag("demo", "--model", tmp_path / "no-bundle")
    assert (result.returncode, result.stdout) == (2, "")
    assert "no-bundle" in result.stderr.splitlines()[-1]
