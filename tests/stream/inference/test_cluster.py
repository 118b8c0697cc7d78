"""The cache, `forget` and `doctor` on a Redis Cluster of real servers, named by one node's URL."""

import asyncio
import uuid
from contextlib import ExitStack

import pytest
import redis
import trustme
from kafka_rig import PATIENCE, Rig, until

from memetag.local.process import LOOPBACK, claim_port
from memetag.local.servers import Redis
from memetag.models.errors import SetupError
from memetag.stream.inference import cache
from memetag.stream.settings import RedisSettings, WorkerSettings
from memetag.stream.tools import doctor

PASSWORD = "hunter2-for-redis"
RIGHTS = "~memetag:* +ping +mget +set +scan +del +cluster|slots +command"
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
            options += ["--repl-diskless-sync-delay", "0", "--cluster-node-timeout", "2000"]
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


@pytest.fixture(scope="module")
def rig(stack, stand_in, nodes):
    """Its worker starts while the node that it is told of is down."""
    with Rig(stack, environment=stand_in) as rig:
        nodes[1].process.stop()
        worker = rig.worker(redis_url=nodes[1].tls)
        worker.process.wait_until(lambda: "Judging without the cache" in worker.log, PATIENCE)
        nodes[1].start()
        yield rig


def judge_all(rig, images):
    ids = [uuid.uuid4().hex for _ in images]
    for id, image in zip(ids, images, strict=True):
        rig.post(id, image)
    return rig.wait(*ids)


def cached_images(rig):
    images = [f"harm {uuid.uuid4().hex}".encode() for _ in range(30)]
    until(lambda: all(verdict["cached"] for verdict in judge_all(rig, images)))
    return images


def examine(url):
    return list(doctor._redis(WorkerSettings(redis_url=url)))


def test_reposts_are_cached_on_every_node_and_forgotten_on_every_node(rig, nodes):
    images = cached_images(rig)
    assert all(node.client.dbsize() for node in nodes[:3])
    settings = RedisSettings(redis_url=nodes[2].tls)
    for verdict in judge_all(rig, images[:8]):
        assert asyncio.run(cache.forget(settings, verdict["sha256"])) == 2
    assert [verdict["cached"] for verdict in judge_all(rig, images)] == [False] * 8 + [True] * 22


def test_doctor_checks_each_primary(nodes):
    nodes[2].client.config_set("maxmemory", 0)
    levels = {text.split()[0]: level for level, text in examine(nodes[0].login)}
    assert [levels.pop(f"{LOOPBACK}:{node.port}") for node in nodes[:3]] == ["ok", "ok", "warning"]
    assert not levels
    with pytest.raises(SetupError, match="not allowed in cluster mode"):
        examine(f"{nodes[0].login}/1")
    with pytest.raises(SetupError, match=r"does not suit a cluster.*retry_on_timeout"):
        examine(f"{nodes[0].login}?retry_on_timeout=yes")


def test_a_refused_write_does_not_log_the_words(rig, nodes):
    cached_images(rig)
    for node in nodes:
        node.client.execute_command("ACL", "SETUSER", "memetag", "-set")
    assert rig.judge(b"private words")["decision"] == "allow"
    for node in nodes:
        node.client.execute_command("ACL", "SETUSER", "memetag", "+set")
    assert "permissions" in rig.workers[0].log
    assert "private" not in rig.workers[0].log


def test_the_cache_follows_a_failover_and_the_loss_of_a_primary(rig, nodes):
    cached_images(rig)
    cluster(nodes[3], "FAILOVER")
    until(lambda: nodes[0].client.info().get("master_link_status") == "up")
    images = cached_images(rig)

    nodes[3].process.stop(grace=0)
    assert {verdict["decision"] for verdict in judge_all(rig, images)} == {"review"}
    cached_images(rig)
    assert PASSWORD not in rig.workers[0].log


def test_forget_fails_while_a_part_of_the_cluster_is_down(nodes):
    nodes[2].process.stop(grace=0)
    with pytest.raises(SetupError, match="Redis failed") as failure:
        asyncio.run(cache.forget(RedisSettings(redis_url=nodes[1].login), "0" * 64))
    assert PASSWORD not in str(failure.value)
