"""The commands around a worker, and what they say when something is wrong."""

import json
import socket
from pathlib import Path

import jsonschema
import pytest
from kafka_rig import Rig, json_post

from memetag.local.process import claim_port
from memetag.stream.settings import WorkerSettings


def assert_one_line(result, *phrases):
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert all(phrase in line for phrase in phrases), line
    assert "hunter2" not in line


def test_a_worker_reads_a_topic_that_a_platform_already_has(rig):
    rig.post(None, json_post(event={"id": 7, "user": {"age": 30}}, media=[{"data": "aGFybQ=="}]))
    rig.environment["BROKER_URL"] = "amqp://"  # Celery's, and Faust's unless it is told otherwise
    paths = {"id_path": "event.id", "metadata_path": "event.user"}
    rig.worker(**paths, image_base64_path="media.0.data", flagged_topic=f"{rig.group}.new")
    (verdict,) = rig.wait("7")
    assert (verdict["text"], verdict["metadata"]) == ("harm", {"age": 30})
    assert f"{rig.group}.new" in rig.admin.list_topics(timeout=30).topics


def test_submit_reports_what_it_cannot_post_and_tail_prints_the_rest(
    stack, stand_in, run_memetag, tmp_path
):
    files = {"a.png": b"harm", "b.png": json_post(b"x", id="other"), "c.png": bytes(200_000)}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with Rig(stack, environment=stand_in, configs={"posts": {"max.message.bytes": "99999"}}) as rig:
        rig.worker()
        submit = run_memetag("submit", tmp_path, *rig.flags())
        assert submit.returncode == 1
        assert "c.png: Too large" in submit.stderr and "Posted 2 of 3" in submit.stderr

        def tail(*flags):
            lines = run_memetag("tail", "--format=jsonl", *flags, *rig.flags()).stdout.splitlines()
            return sorted(json.loads(line)["id"] for line in lines)

        assert tail("--limit=2") == [f"{tmp_path}/a.png", f"{tmp_path}/b.png"]
        assert tail("--flagged", "--no-follow") == [f"{tmp_path}/a.png"]
        assert tail("--new", "--no-follow") == []


@pytest.mark.parametrize(
    "command", [["worker", "--metrics-port=0"], ["tail"], ["submit", __file__]]
)
def test_an_unreachable_broker_is_one_line(run_memetag, command):
    address = f"127.0.0.1:{claim_port()}"
    assert_one_line(run_memetag(*command, "--brokers", address), address, "memetag dev")


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--posts-topic=no-such-topic"], "no topic no-such-topic"),
        (["--posts-topic=a b"], "--posts-topic"),
        (["--flagged-topic=memetag.posts"], "its own topic"),
        (["--brokers=kafka://127.0.0.1:1"], "no scheme"),
        (["--redis-url=redis://:hunter2#@127.0.0.1"], "--redis-url"),
        (["--url-hosts=*"], "--url-hosts"),
        (["--kafka-username=a", "--kafka-password=hunter2"], "--kafka-tls"),
    ],
)
def test_a_wrong_setting_is_one_line(stack, run_memetag, flags, phrase):
    local = ["--metrics-port=0", "--brokers", stack.kafka.address]
    assert_one_line(run_memetag("worker", *local, *flags), phrase)


def test_a_bank_topic_that_deletes_by_age_is_one_line(stack, run_memetag):
    with Rig(stack, configs={"bank": {"cleanup.policy": "compact,delete"}}) as rig:
        result = run_memetag("worker", "--metrics-port=0", *rig.flags())
    assert_one_line(result, rig.topics["bank"], "cleanup.policy=compact")


def test_a_metrics_port_in_use_is_one_line(stack, run_memetag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run_memetag("worker", "--metrics-port", port, "--brokers", stack.kafka.address)
    assert_one_line(result, "in use", "--metrics-port")


def test_secrets_are_masked_when_settings_are_shown():
    settings = WorkerSettings(
        kafka_tls=True,
        kafka_username="memetag",
        kafka_password="hunter2",
        kafka_key_password="hunter2",
        redis_url="redis://:hunter2@127.0.0.1",
    )
    assert "hunter2" not in f"{settings!r} {settings} {settings.model_dump_json()}"


def test_the_post_schema_tells_good_posts_from_bad(run_memetag):
    validator = jsonschema.Draft202012Validator(json.loads(run_memetag("schema", "post").stdout))
    assert validator.is_valid({"id": 7, "image_url": "https://cdn.example/a", "more": 1})
    assert not validator.is_valid({"id": "a"})
    assert not validator.is_valid({"image_base64": "AA==", "metadata": "text"})


def test_tail_reads_a_verdict_that_0_2_0_wrote(rig, run_memetag):
    old = (Path(__file__).parent / "verdict-0.2.0.json").read_bytes()
    for value in (b"[]", b"\xff", old):
        rig.producer.produce(rig.topics["verdicts"], value)
    rig.flush()
    tail = run_memetag("tail", "--format=jsonl", "--no-follow", *rig.flags())
    assert json.loads(tail.stdout).items() >= json.loads(old).items()
    assert tail.stderr.count("is not a verdict") == 2


def test_submit_posts_files_and_a_caption_together(rig, run_memetag, tmp_path):
    for name in ("fine", "harm"):
        (tmp_path / name).write_text(name)
    rig.worker()
    assert not run_memetag(
        "submit", tmp_path, "--together", "--caption=hi", *rig.flags()
    ).returncode
    (verdict,) = rig.wait(str(tmp_path))
    assert [each["text"] for each in (*verdict["parts"], verdict["caption"])] == [
        "fine",
        "harm",
        "hi",
    ]


def test_a_malformed_path_stops_a_worker(run_memetag):
    assert_one_line(run_memetag("worker", "--image-url-path=media[0].url"), "--image-url-path", "*")
