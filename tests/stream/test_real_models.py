"""A worker with the bundle that ships, against another Kafka client and against `scan`."""

import json

import jsonschema
import onnx.parser
import pytest
from kafka_rig import Rig, WebServer, json_post, plain_picture, until

from memetag.models.bundles.bundle import Bundle
from memetag.models.bundles.manifest import DetectorSpec, Score
from memetag.samples import draw_meme, samples


@pytest.fixture(scope="module")
def web():
    with WebServer(lambda request: request.reply(200, samples()[request.path[1:]])) as server:
        yield server


@pytest.fixture(scope="module")
def rig(stack, web):
    with Rig(stack) as rig:
        rig.worker(url_hosts=web.host, batch_timeout=600).ready()
        yield rig


def test_every_format_gets_the_verdict_of_scan(rig, web, run_memetag, tmp_path):
    for name, image in samples().items():
        # Bytes after an image's end change nothing but its hash, so each format is judged afresh.
        (tmp_path / name).write_bytes(image)
        rig.post(f"raw/{name}", image + b"raw", headers={"post_id": "p", "metadata": '{"a": 1}'})
        rig.post(
            None, json_post(image + b"json", id=f"json/{name}", post_id="p", metadata={"a": 1})
        )
        url = f"http://{web.host}/{name}"
        rig.post(f"url/{name}", json_post(image_url=url, post_id="p", metadata={"a": 1}))
    scan = run_memetag("scan", tmp_path, "--format", "jsonl")
    expected = {v["id"].rpartition("/")[2]: v for v in map(json.loads, scan.stdout.splitlines())}
    assert expected.keys() == samples().keys()
    assert any(verdict["scores"]["harmful"] is not None for verdict in expected.values())

    schema = json.loads(run_memetag("schema", "verdict").stdout)
    for name, scanned in expected.items():
        for verdict in rig.wait(f"raw/{name}", f"json/{name}", f"url/{name}"):
            jsonschema.validate(verdict, schema)
            for field in ("decision", "reasons", "is_meme", "text", "model", "cached"):
                assert verdict[field] == scanned[field]
            assert verdict["scores"] == pytest.approx(scanned["scores"], abs=0.02)
            assert (verdict["post_id"], verdict["metadata"]) == ("p", {"a": 1})


def test_a_corrupt_image_is_dead_lettered_and_its_batch_goes_on(rig):
    broken = b"\xff\xd8\xff\xe0 not a picture"
    for id, image in [("first", plain_picture(1)), ("broken", broken), ("last", plain_picture(2))]:
        rig.post(id, image, partition=0)
    verdicts = rig.wait("first", "broken", "last")
    assert [verdict["decision"] for verdict in verdicts] == ["skip", "error", "skip"]
    (letter,) = rig.all_records("dead_letters")
    assert (letter.key(), letter.value()) == (b"broken", broken)
    assert dict(letter.headers())["memetag.error.code"] == b"corrupt_image"


def test_a_single_pixel_is_skipped(rig):
    assert rig.judge(plain_picture(side=1))["decision"] == "skip"


def test_one_image_with_two_overlay_texts_is_judged_twice(rig):
    image, texts = draw_meme("as drawn", seed=10), ["have a lovely day", "the virus is their fault"]
    for text in texts:
        rig.post(text, json_post(image, overlay_text=text))
    one, other = rig.wait(*texts)
    assert [(v["text"], v["cached"]) for v in (one, other)] == [(text, False) for text in texts]
    assert one["sha256"] == other["sha256"]
    assert one["gate"] != other["gate"]
    assert "drawn" in rig.judge(image)["text"].lower()


def test_copies_in_flight_are_computed_once_and_a_repost_is_cached(rig):
    (worker,) = rig.workers
    image, ids = draw_meme("going viral", "right now", seed=11), [f"copy-{n}" for n in range(20)]
    computed = worker.metric("memetag_batch_size_sum")
    for id in ids:
        rig.post(id, image)
    copies = rig.wait(*ids)
    assert sum(not verdict["cached"] for verdict in copies) == 1
    assert worker.metric("memetag_cache_lookups_total", result="in_flight") > 0

    repost = rig.judge(json_post(image))
    assert repost["cached"]
    assert all((v["scores"], v["text"]) == (repost["scores"], repost["text"]) for v in copies)
    assert worker.metric("memetag_batch_size_sum") == computed + 1


def test_metrics_count_what_was_published(rig):
    (worker,) = rig.workers
    rig.judge(draw_meme("me on monday", "waiting for friday", seed=1) + b"metrics")
    verdicts = [json.loads(record.value()) for record in rig.all_records("verdicts")]
    until(lambda: worker.metric("memetag_verdicts_total") == len(verdicts))
    counts = {
        "memetag_latency_seconds_count": verdicts,
        "memetag_cache_lookups_total": verdicts,
        "memetag_gate_total": [v for v in verdicts if v["is_meme"] is not None],
        "memetag_dead_letters_total": [v for v in verdicts if v["error"]],
    }
    for name, counted in counts.items():
        assert worker.metric(name) == len(counted), name
    scored = [v for v in verdicts if v["scores"]["harmful"] is not None]
    assert worker.metric("memetag_score_count", score="harmful") == len(scored)
    for stage in ("cache", "queue", "decode", "publish"):
        assert worker.metric("memetag_stage_seconds_count", stage=stage) > 0
    assert "memetag_consumer_lag{" in worker.get("/metrics")[1]


def test_the_parent_stays_without_torch_and_on_loopback(rig):
    parent = rig.workers[0].family()[0]
    assert not any("libtorch" in region.path for region in parent.memory_maps())
    listening = [c.laddr.ip for c in parent.net_connections() if c.status == "LISTEN"]
    assert listening == ["127.0.0.1"]


def test_a_new_encoder_reads_no_words_again(stack, tmp_path):
    """The second bundle is the user's own network on the picture, which the first never ran."""
    graph = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 17]>
        mean (float[1, 3, 8, 8] x) => (float[1] y) {
            y = ReduceMean <axes = [1, 2, 3], keepdims = 0> (x)
        }"""
    )
    own = DetectorSpec(
        name="own",
        kind="onnx_picture",
        needs="picture",
        scores={"bright": Score(threshold=0.5)},
        files=["own.onnx"],
        options={"side": 8},
    )
    Bundle.of("own", [own], {"own.onnx": graph.SerializeToString()}).save(tmp_path / "own")
    image = draw_meme("read only once", seed=12)
    verdicts = []
    for model, readings in ((None, 1), (tmp_path / "own", 0)):
        with Rig(stack) as rig:
            worker = rig.worker(model=model, batch_timeout=600)
            verdicts.append(rig.judge(image))
            assert worker.metric("memetag_stage_seconds_count", stage="hash") == readings
            assert worker.metric("memetag_stage_seconds_count", stage="encode_image") == 1
    assert "once" in verdicts[0]["text"].lower() and verdicts[1]["text"] == verdicts[0]["text"]
    assert verdicts[1]["reasons"] == ["bright"]
