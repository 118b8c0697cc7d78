"""What an operator sees and relies on: traces, logs, latency and the examples."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import kafka_speed
import pytest
from kafka_rig import Rig, WebServer, json_post, until

from memetag.models.job import Job
from memetag.models.post import Content
from memetag.samples import draw_meme
from memetag.stream.inference.model_processes import ModelProcesses
from memetag.stream.settings import WorkerSettings

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
TRACE = {"traceparent": f"00-{TRACE_ID}-00f067aa0ba902b7-01".encode(), "tracestate": b"a=1"}


@pytest.fixture(scope="module")
def web():
    def flaky(request):
        request.reply(200, b"harm") if len(request.server.paths) > 1 else request.reply(503)

    with WebServer(flaky) as server:
        yield server


@pytest.fixture(scope="module")
def rig(stack, stand_in, web):
    small = {"dead_letters": {"max.message.bytes": "10000"}}
    with Rig(stack, environment=stand_in, configs=small) as rig:
        logs = {"log_level": "debug", "log_format": "json"}
        rig.worker(url_hosts=web.host, **logs)
        yield rig


def headers_in(rig, role, verdict):
    (record,) = (r for r in rig.all_records(role) if r.key() == verdict["id"].encode())
    return dict(record.headers() or ())


def test_the_trace_follows_a_post_through_a_retry(rig, web):
    verdict = rig.judge(json_post(image_url=f"http://{web.host}/"), headers=TRACE | {"own": b"x"})
    assert headers_in(rig, "retries", verdict).items() >= TRACE.items()
    assert headers_in(rig, "verdicts", verdict) == headers_in(rig, "flagged", verdict) == TRACE


@pytest.mark.parametrize("padding", [0, 20_000])
def test_the_trace_is_in_a_dead_letter_and_its_line_of_the_log(rig, padding):
    verdict = rig.judge(b"corrupt" + bytes(padding), headers=TRACE)
    assert headers_in(rig, "dead_letters", verdict).items() >= TRACE.items()
    lines = [json.loads(line) for line in rig.workers[0].log.splitlines()]
    line = next(line for line in lines if line.items() >= verdict["source"].items())
    assert (line["level"], line["trace_id"]) == ("warning", TRACE_ID)
    assert "corrupt_image" in line["message"]


def test_a_malformed_trace_is_dropped(rig):
    verdict = rig.judge(
        b"private", headers={"traceparent": b'"}\n\x1b[2Jprivate', "tracestate": b"a"}
    )
    assert headers_in(rig, "verdicts", verdict) == {}
    assert "private" not in rig.workers[0].log


def test_a_timestamp_that_cannot_be_true_is_no_latency(rig):
    (worker,) = rig.workers
    rig.judge(b"now")
    for stamp in (1, 1_798_876_800):  # the second is in seconds
        rig.judge(b"then", timestamp=stamp)
    until(lambda: worker.metric("memetag_verdicts_total") == len(rig.all_records("verdicts")))
    assert 0 < worker.metric("memetag_latency_seconds_sum") < 86400


def test_the_rig_refuses_a_metric_that_does_not_exist(rig):
    (worker,) = rig.workers
    with pytest.raises(LookupError, match="no metric"):
        worker.metric("memetag_verdicts")
    with pytest.raises(LookupError, match="decision"):
        worker.metric("memetag_verdicts_total", result="allow")


def test_a_post_does_not_wait_for_one_that_came_with_it(rig, tmp_path):
    rig.post("slow", json_post(b"x", overlay_text=f"await {tmp_path}/go"), partition=0)
    rig.post("quick", b"quick", partition=0)
    rig.wait("quick", seconds=50)
    assert "slow" not in rig.verdicts()
    (tmp_path / "go").touch()
    assert rig.wait("slow")[0]["decision"] == "allow"


def test_the_examples(stack, stand_in, tmp_path):
    def run(name, *arguments):
        script = Path(__file__).parents[2] / "examples" / name
        command = [sys.executable, script, "--brokers", stack.kafka.address, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=240)

    (tmp_path / "a.png").write_bytes(b"fine")
    (tmp_path / "b.png").write_bytes(b"harm".ljust(2_000_000))
    with Rig(stack, environment=stand_in) as rig:
        # Also as a worker runs that has no access to the bank's two topics.
        rig.worker(use_bank=False, bank_topic=f"{rig.group}.unused")
        run("produce.py", "--topic", rig.topics["posts"], *tmp_path.iterdir())
        acted = run("consume.py", "--topic", rig.topics["verdicts"], "--limit=2").stdout
        assert sorted(acted.splitlines()) == ["'a.png': publish", "'b.png': ask a moderator"]
        assert f"{rig.group}.unused" not in rig.admin.list_topics(timeout=30).topics


def test_the_speed_benchmark_sees_the_time_that_a_post_takes(stack, stand_in, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", stand_in["PYTHONPATH"])
    speed = kafka_speed.measure(stack, [f"sleep 0.1 {n}".encode() for n in range(5)], "alone")
    assert speed.p99_ms >= speed.p50_ms >= 100
    assert 0 < speed.images_per_s <= 10
    assert speed.peak_mb > 0


@pytest.mark.gpu
@pytest.mark.slow
def test_the_model_process_reports_the_cards_memory():
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA card")

    async def measure():
        settings = WorkerSettings(device="cuda")
        process = ModelProcesses(settings)
        try:
            await process.load(settings, Job(content=Content(image=draw_meme("on a card"))))
            return await process.card_memory()
        finally:
            await process.kill()

    used, total = asyncio.run(measure())
    assert 100e6 < used < total
