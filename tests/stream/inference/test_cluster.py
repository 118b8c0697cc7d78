"""A worker, `forget` and `doctor` on a Redis Cluster of real servers, named by one node's URL."""

import asyncio
import os
import signal
import uuid
from contextlib import ExitStack, contextmanager

import pytest
import redis
import trustme
from kafka_rig import until

from memetag.local.process import LOOPBACK, claim_port
from memetag.local.servers import Redis
from memetag.models.errors import SetupError
from memetag.stream.inference import cache
from memetag.stream.settings import RedisSettings, WorkerSettings
from memetag.stream.tools import doctor

PASSWORD = "hunter2-for-redis"
RIGHTS = "~memetag:* +ping +mget +set +scan +del +cluster|slots +command"
SHA256 = "0" * 64
SLOTS = [(0, 5460), (5461, 10922), (10923, 16383)]


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, cache_dir):
    """Three primaries, and a replica of the first."""
    authority, pem = trustme.CA(), tmp_path_factory.mktemp("pem")
    authority.cert_pem.write_to_path(pem / "ca")
    authority.issue_cert(LOOPBACK).private_key_and_cert_chain_pem.write_to_path(pem / "node")
    with ExitStack() as running:
        nodes = []
        for _ in range(4):
            bus, tls = claim_port(), claim_port()
            options = ["--cluster-enabled", "yes", "--cluster-port", str(bus)]
            options += ["--requirepass", PASSWORD, "--masterauth", PASSWORD]
            options += ["--repl-diskless-sync-delay", "0", "--cluster-node-timeout", "3000"]
            options += ["--tls-port", str(tls), "--tls-auth-clients", "no"]
            options += ["--tls-cert-file", pem / "node", "--tls-key-file", pem / "node"]
            options += ["--user", "memetag", "on", f">{PASSWORD}", *RIGHTS.split()]
            node = Redis(tmp_path_factory.mktemp("node"), cache_dir, options=options)
            node.login = node.url.replace("//", f"//:{PASSWORD}@")
            node.tls = f"rediss://memetag:{PASSWORD}@{LOOPBACK}:{tls}?ssl_ca_certs={pem / 'ca'}"
            node.client = running.enter_context(redis.Redis.from_url(node.login))
            nodes.append(running.enter_context(node))
            cluster(nodes[0], "MEET", LOOPBACK, node.port, bus)
        for node, slots in zip(nodes, SLOTS, strict=False):
            cluster(node, "ADDSLOTSRANGE", *slots)
        until(lambda: all(b"cluster_state:ok" in cluster(node, "INFO") for node in nodes))
        cluster(nodes[3], "REPLICATE", cluster(nodes[0], "MYID"))
        until(lambda: nodes[3].client.info()["master_link_status"] == "up")
        yield nodes


def cluster(node, *command):
    answer = node.client.execute_command("CLUSTER", *command)
    return answer.encode() if isinstance(answer, str) else answer


@pytest.fixture
def all_cached(nodes, monkeypatch):
    """A function that writes to every node, and tells whether all of it can be read back."""
    monkeypatch.setattr(cache, "REST_SECONDS", 0.1)
    connection = cache.Connection(RedisSettings(redis_url=nodes[1].tls))
    store = cache.Cache(connection, ttl=60)

    async def all_cached():
        values = {f"memetag:scores:{uuid.uuid4()}:{SHA256}": b"private" for _ in range(50)}
        await store.write(values)
        return await store.read(list(values), bytes) == values

    with asyncio.Runner() as runner:
        yield lambda: runner.run(all_cached())
        runner.run(connection.aclose())


@contextmanager
def silent(node):
    """As when its host is lost: connections stay open, and nothing answers."""
    os.killpg(node.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.killpg(node.process.pid, signal.SIGCONT)


def examine(url):
    return list(doctor._redis(WorkerSettings(redis_url=url)))


def test_an_image_is_forgotten_on_every_node(all_cached, nodes):
    until(all_cached)
    assert all(node.client.dbsize() for node in nodes[:3])
    assert asyncio.run(cache.forget(RedisSettings(redis_url=nodes[2].tls), SHA256)) >= 50
    assert not any(node.client.dbsize() for node in nodes[:3])


def test_a_worker_finds_its_reposts_and_their_cases_on_every_node(rig, nodes):
    ids = [str(n) for n in range(40)]
    worker = rig.worker(redis_url=nodes[1].tls)
    rounds = []
    for name, edit in [("first", ""), ("repost", ""), ("copy", "resaved")]:
        for id in ids:
            rig.post(name + id, f"harm {id}|{id}|{edit}".encode())
        rounds.append(rig.wait(*(name + id for id in ids)))
    assert [{v["cached"] for v in each} for each in rounds] == [{False}, {True}, {False}]
    first, reposts, copies = ([v["case_id"] for v in each] for each in rounds)
    assert first == reposts == copies
    assert len(set(first)) == len(ids)
    assert all(node.client.keys("memetag:scores:*") for node in nodes[:3])
    assert worker.metric("memetag_cache_errors_total") == 0
    worker.process.stop(grace=0)
    for node in nodes[:3]:
        node.client.flushall()


def test_doctor_checks_each_primary(nodes):
    nodes[2].client.config_set("maxmemory", 0)
    levels = {text.split()[0]: level for level, text in examine(nodes[0].login)}
    assert [levels.pop(f"{LOOPBACK}:{node.port}") for node in nodes[:3]] == ["ok", "ok", "warning"]
    assert not levels
    with pytest.raises(SetupError, match="not allowed in cluster mode"):
        examine(f"{nodes[0].login}/1")
    with pytest.raises(SetupError, match=r"does not suit a cluster.*retry_on_timeout"):
        examine(f"{nodes[0].login}?retry_on_timeout=yes")


def test_a_refused_write_does_not_log_the_words(all_cached, nodes, caplog):
    until(all_cached)
    for node in nodes:
        node.client.execute_command("ACL", "SETUSER", "memetag", "-set")
    assert not all_cached()
    for node in nodes:
        node.client.execute_command("ACL", "SETUSER", "memetag", "+set")
    assert "permissions" in caplog.text and "private" not in caplog.text


def test_the_cluster_is_found_though_its_node_is_silent_at_first(all_cached, nodes):
    with silent(nodes[1]):
        assert not all_cached()
    until(all_cached)


def test_the_cache_follows_a_failover_from_a_primary_that_falls_silent(all_cached, nodes, caplog):
    until(all_cached)
    with silent(nodes[0]):
        assert not all_cached()
        cluster(nodes[3], "FAILOVER", "TAKEOVER")
        until(all_cached)
    assert PASSWORD not in caplog.text


def test_forget_fails_while_a_part_of_the_cluster_is_down(nodes):
    nodes[2].process.stop(grace=0)
    with pytest.raises(SetupError, match="Redis failed") as failure:
        asyncio.run(cache.forget(RedisSettings(redis_url=nodes[1].login), SHA256))
    assert PASSWORD not in str(failure.value)
