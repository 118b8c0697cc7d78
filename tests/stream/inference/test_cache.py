"""Whatever Redis does, verdicts go on and stay the same, and caching resumes by itself."""

import os
import signal
import uuid

import pytest
import redis
from kafka_rig import Rig, until

from memetag.local.servers import Redis

PASSWORD = "hunter2-for-redis"


@pytest.fixture(scope="module")
def server(tmp_path_factory, cache_dir):
    folder = tmp_path_factory.mktemp("redis")
    with Redis(folder, cache_dir, options=["--requirepass", PASSWORD]) as server:
        server.login = server.url.replace("//", f"//:{PASSWORD}@")
        yield server


@pytest.fixture(scope="module")
def rig(stack, stand_in, server):
    with Rig(stack, environment=stand_in) as rig:
        rig.worker(redis_url=server.login, cache_ttl=5000).ready()
        yield rig


@pytest.fixture
def client(server):
    with redis.Redis.from_url(server.login) as client:
        yield client


@pytest.fixture
def image(rig):
    """One that is cached."""
    image = f"harm {uuid.uuid4().hex}".encode()
    until(lambda: rig.judge(image)["cached"])
    return image


def assert_judged_afresh_and_then_cached(rig, image, recover=lambda: None):
    verdict = rig.judge(image)
    assert (verdict["decision"], verdict["risk"], verdict["cached"]) == ("review", 0.9, False)
    recover()
    until(lambda: rig.judge(image)["cached"])


def test_every_entry_expires(client, image):
    kinds = {name.split(b":")[1] for name in client.scan_iter()}
    assert kinds == {b"features", b"scores", b"case", b"case-lookup"}
    assert all(0 < client.ttl(name) <= 5000 for name in client.scan_iter())


def test_redis_is_flushed(rig, client, image):
    client.flushall()
    assert_judged_afresh_and_then_cached(rig, image)


@pytest.mark.parametrize("garbage", [b"", b"{}", b"\x00\x00\x00\x00{}", "list", "another's"])
def test_redis_holds_garbage(rig, client, image, garbage):
    if garbage == "another's":
        sha256 = rig.judge(b"fine")["sha256"]
        garbage = client.get(client.keys(f"memetag:scores:*{sha256}")[0])
    for name in client.scan_iter():
        client.delete(name)
        client.rpush(name, "x") if garbage == "list" else client.set(name, garbage)
    assert_judged_afresh_and_then_cached(rig, image)
    client.flushall()


def test_redis_is_down(rig, server, image):
    server.process.stop(grace=0)
    assert_judged_afresh_and_then_cached(rig, image, server.start)
    (worker,) = rig.workers
    assert worker.metric("memetag_cache_errors_total", cause="unavailable") > 0
    assert "Judging without the cache" in worker.log
    assert PASSWORD not in worker.log


def test_redis_hangs(rig, server, image):
    os.kill(server.process.pid, signal.SIGSTOP)
    assert_judged_afresh_and_then_cached(
        rig, image, lambda: os.kill(server.process.pid, signal.SIGCONT)
    )


def test_a_refused_write_does_not_log_the_words(rig, client, image):
    client.execute_command("ACL", "SETUSER", "default", "-set")
    try:
        assert rig.judge(b"private words")["decision"] == "allow"
    finally:
        client.execute_command("ACL", "SETUSER", "default", "+set")
    assert "permissions" in rig.workers[0].log
    assert "private" not in rig.workers[0].log


def test_new_heads_reuse_features_and_never_the_old_scores(rig, stack, stand_in, server, image):
    with Rig(stack, environment=stand_in | {"STAND_IN_FEATURES": rig.group}) as other:
        worker = other.worker(redis_url=server.login).ready()
        assert other.judge(image)["cached"]
        assert worker.metric("memetag_cache_lookups_total", result="features") == 1
