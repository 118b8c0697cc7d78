"""`memetag doctor` on real servers, sound and broken."""

import asyncio
import re
import shutil
import socket
import socketserver
import uuid
from threading import Thread

import pytest
from confluent_kafka.admin import AdminClient, NewTopic
from kafka_rig import until

from memetag.local.process import LOOPBACK, claim_port
from memetag.local.servers import Redis
from memetag.models.bundles.bundle import DEFAULT
from memetag.models.bundles.registry import Registry
from memetag.stream.kafka.topics import Topic, describe_topics
from memetag.stream.settings import MAX_MESSAGE_BYTES, WorkerSettings
from memetag.stream.tools import doctor


@pytest.fixture
def examine(stack):
    """The remarks that are not `ok`, as the command prints them."""

    def run(**given):
        sound = {"brokers": stack.kafka.address, "redis_url": stack.redis.url, "device": "cpu"}
        remarks = doctor.examine(WorkerSettings(**sound | given), None)
        return [" ".join(remark) for remark in remarks if remark[0] != "ok"]

    return run


def test_a_sound_setup_passes_and_its_models_judge(stack, run_memetag):
    servers = ["--brokers", stack.kafka.address, "--redis-url", stack.redis.url]
    result = run_memetag("doctor", *servers, "--load-models", "--block-threshold=0.9")
    rows = [line.split()[:2] for line in result.stdout.splitlines()]
    assert (result.returncode, {level for level, _ in rows}) == (0, {"ok"}), result.stdout
    subjects = ["kafka", *["topic"] * 8, "redis", "paths", "bundle", "policy", "device", "models"]
    assert [subject for _, subject in rows] == subjects
    assert "block harmful from 0.9" in result.stdout


def test_every_fault_is_told_at_once_and_no_secret(run_memetag, tmp_path):
    (tmp_path / "policy.toml").write_text("[harmful]\nreview = 7\n")
    result = run_memetag(
        "doctor",
        f"--brokers={LOOPBACK}:{claim_port()}",
        f"--policy={tmp_path}/policy.toml",
        "--device=cuda",
        "--kafka-tls",
        "--kafka-username=memetag",
        MEMETAG_KAFKA_PASSWORD="hunter2",
        MEMETAG_REDIS_URL=f"redis://:hunter2@{LOOPBACK}:{claim_port()}",
        CUDA_VISIBLE_DEVICES="",
    )
    assert result.returncode == 1
    fixes = ["--brokers", "--redis-url", "harmful.review", "--device cpu"]
    faults = [line for line in result.stdout.splitlines() if line.startswith("fault")]
    assert all(fix in line for line, fix in zip(faults, fixes, strict=True))
    assert "hunter2" not in result.stdout + result.stderr


def test_servers_that_accept_and_never_answer_are_given_up_on(examine, monkeypatch):
    monkeypatch.setattr(doctor, "_PATIENCE_SECONDS", 0.2)
    with socket.create_server((LOOPBACK, 0)) as mute:
        address = f"{LOOPBACK}:{mute.getsockname()[1]}"
        found = examine(brokers=address, redis_url=f"redis://{address}")
    assert [line.partition(" gave no answer")[0] for line in found] == [
        f"fault kafka Kafka at {address}",
        f"fault redis Redis at {address}",
    ]


def test_a_broker_that_advertises_a_dead_address_is_told_from_one_that_is_down(stack, examine):
    real, dead = stack.kafka.port, claim_port()

    class Relay(socketserver.StreamRequestHandler):
        """The real broker, with another port in what it says of itself."""

        def handle(self):
            with (
                socket.create_connection((LOOPBACK, real)) as broker,
                broker.makefile("rb") as file,
            ):
                while size := self.rfile.read(4):
                    broker.sendall(size + self.rfile.read(int.from_bytes(size)))
                    answer = (size := file.read(4)) + file.read(int.from_bytes(size))
                    self.wfile.write(answer.replace(real.to_bytes(4), dead.to_bytes(4)))

    with socketserver.TCPServer((LOOPBACK, 0), Relay) as relay:
        Thread(target=relay.handle_request, daemon=True).start()
        (line,) = examine(brokers=f"{LOOPBACK}:{relay.server_address[1]}")
    assert f"sends clients to {LOOPBACK}:{dead}" in line and "advertised.listeners" in line


@pytest.mark.parametrize(
    ("role", "configs", "level", "fix"),
    [
        ("bank", {}, "fault", "cleanup.policy=compact"),
        ("bank", {"cleanup.policy": "compact,delete"}, "fault", "cleanup.policy=compact"),
        ("bank", {"cleanup.policy": "compact"}, "warning", "max.compaction.lag.ms"),
        ("posts", {"cleanup.policy": "compact"}, "fault", "cleanup.policy=delete"),
        ("posts", {"max.message.bytes": "500000"}, "warning", f"={MAX_MESSAGE_BYTES}"),
        ("posts", {"retention.bytes": "1000000"}, "warning", "retention.bytes"),
        ("verdicts", {"max.message.bytes": "500000"}, "fault", "max.message.bytes=1048588"),
        ("verdicts", {"retention.ms": "-1"}, "warning", "retention.ms"),
        (
            "window",
            {"retention.ms": "3600000", "max.message.bytes": str(MAX_MESSAGE_BYTES)},
            "warning",
            "--revision-hours",
        ),
    ],
)
def test_a_topic_that_would_do_harm_is_named(stack, examine, role, configs, level, fix):
    name = uuid.uuid4().hex
    admin = AdminClient({"bootstrap.servers": stack.kafka.address, "log_level": 0})
    admin.create_topics([NewTopic(name, 2, config=configs)])[name].result()
    until(lambda: name in admin.list_topics(timeout=30).topics)
    (line,) = examine(**{f"{role}_topic": name})
    assert line.startswith(f"{level} topic {name}: ") and fix in line


def test_a_missing_topic_is_a_fault_and_is_not_made(stack, examine):
    name = uuid.uuid4().hex
    (line,) = examine(flagged_topic=name)
    assert line.startswith(f"fault topic {name}: is missing") and "memetag topics create" in line
    assert not asyncio.run(describe_topics(stack.settings, [name]))
    assert examine(bank_topic=name, use_bank=False) == []


def test_an_absent_bank_is_a_fault(examine):
    name = uuid.uuid4().hex
    (line,) = examine(bank_topic=name)
    assert line.startswith(f"fault topic {name}: is missing")


def test_what_only_a_larger_cluster_shows():
    topic = Topic(name="memetag.posts", partitions=1, replication=1, leaderless=1, configs={})
    remarks = doctor.check_topic(WorkerSettings(), topic, brokers=3)
    assert [(level, text.rpartition(". ")[2]) for level, text in remarks] == [
        ("fault", "Start their brokers."),
        ("warning", "Add replicas."),
        ("warning", "Add partitions."),
        ("warning", "Grant DescribeConfigs on it."),
    ]


@pytest.mark.parametrize(
    ("options", "login", "expected"),
    [
        (["--maxmemory", "0"], "", "warning redis .* never makes room"),
        (["--requirepass", "other"], ":hunter2@", "fault redis .* refuses the login"),
        (["--min-replicas-to-write", "1"], "", "fault redis .* refuses a command"),
        (["--rename-command", "AUTH", ""], ":hunter2@", "fault redis .* refuses a command"),
        (["--rename-command", "INFO", ""], "", "warning redis .* hides its limits"),
    ],
)
def test_a_redis_that_is_set_up_wrongly(examine, tmp_path, cache_dir, options, login, expected):
    with Redis(tmp_path, cache_dir, options=options) as redis:
        (line,) = examine(redis_url=f"redis://{login}{LOOPBACK}:{redis.port}")
    assert re.match(expected, line) and "hunter2" not in line


def test_a_damaged_registry_is_told_once(examine, tmp_path):
    registry = Registry(tmp_path)
    name = registry.add(DEFAULT)
    registry.promote(name, replacing=None)
    assert examine(registry=tmp_path) == []
    (line,) = examine(registry=tmp_path, model=name)
    assert line.startswith("warning registry --model wins")

    next(registry.folder(name).glob("*.safetensors")).write_bytes(b"rot")
    (line,) = examine(registry=tmp_path)
    assert line.startswith("fault bundle") and "checksum" in line

    shutil.rmtree(tmp_path)
    (line,) = examine(registry=tmp_path)
    assert line.startswith("fault registry") and "--registry" in line
