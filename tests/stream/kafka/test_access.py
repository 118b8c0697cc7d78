"""TLS, SASL and ACLs against a broker of its own, which is also stopped and restarted."""

import asyncio
import os
import signal
import uuid

import pytest
import trustme
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    NewTopic,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)
from kafka_rig import Rig, until

from memetag.local import stack as local
from memetag.local.process import claim_port
from memetag.local.servers import Redis
from memetag.models.errors import SetupError
from memetag.stream.bank import commands
from memetag.stream.kafka.topics import partitions_of
from memetag.stream.settings import KafkaSettings, WorkerSettings
from memetag.stream.worker import _prepare_bank, _prepare_window

PASSWORD = "hunter2-for-kafka"
LOGIN = {"kafka_username": "memetag", "kafka_password": PASSWORD}
PROTOCOLS = {"TLS": "SSL", "MUTUAL": "SSL", "SASL": "SASL_SSL", "CLEAR": "SASL_PLAINTEXT"}


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pem"), trustme.CA()
    server, client = authority.issue_cert("127.0.0.1"), authority.issue_cert("client.example")
    key = load_pem_private_key(server.private_key_pem.bytes(), None)
    pkcs8 = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (folder / "server").write_bytes(pkcs8 + server.cert_chain_pems[0].bytes())
    authority.cert_pem.write_to_path(folder / "ca")
    client.cert_chain_pems[0].write_to_path(folder / "cert")
    client.private_key_pem.write_to_path(folder / "key")
    return folder


@pytest.fixture(scope="module")
def addresses():
    return {name: f"127.0.0.1:{claim_port()}" for name in PROTOCOLS}


@pytest.fixture(scope="module")
def stack(cache_dir, pem, addresses):
    plain = "org.apache.kafka.common.security.plain.PlainLoginModule required"
    scram = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
    protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **PROTOCOLS}
    properties = {
        "listeners": ",".join(f"{name}://{address}" for name, address in addresses.items()),
        "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
        "auto.create.topics.enable": "false",
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "allow.everyone.if.no.acl.found": "true",
        "super.users": "User:ANONYMOUS",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": pem / "server",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": pem / "ca",
        "listener.name.mutual.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
    }
    for name in ("sasl", "clear"):
        properties |= {
            f"listener.name.{name}.plain.sasl.jaas.config": f'{plain} user_memetag="{PASSWORD}";',
            f"listener.name.{name}.scram-sha-256.sasl.jaas.config": scram,
            f"listener.name.{name}.scram-sha-512.sasl.jaas.config": scram,
        }
    with local.running(cache_dir, kafka_properties=properties) as stack, Rig(stack) as rig:
        for mechanism in (ScramMechanism.SCRAM_SHA_256, ScramMechanism.SCRAM_SHA_512):
            info = ScramCredentialInfo(mechanism, 4096)
            user = UserScramCredentialUpsertion("memetag", info, PASSWORD.encode())
            rig.admin.alter_user_scram_credentials([user])["memetag"].result()
        # The controller answers before the broker has heard of the change.
        described = rig.admin.describe_user_scram_credentials
        until(lambda: [len(u.scram_credential_infos) for u in described().result().values()] == [2])
        yield stack


@pytest.fixture
def connect(stack, addresses, pem):
    def connect(listener, **given):
        files = {name: pem / value for name, value in given.items() if name.endswith("_file")}
        settings = KafkaSettings(brokers=addresses[listener], **(given | files))
        return asyncio.run(partitions_of(settings, [settings.posts_topic]))

    return connect


TRUST = {"kafka_ca_file": "ca"}


@pytest.mark.parametrize(
    ("listener", "given"),
    [
        ("TLS", TRUST),
        ("MUTUAL", {**TRUST, "kafka_cert_file": "cert", "kafka_key_file": "key"}),
        ("SASL", {**TRUST, **LOGIN}),
        ("SASL", {**TRUST, **LOGIN, "kafka_sasl_mechanism": "SCRAM-SHA-256"}),
        ("CLEAR", {**LOGIN, "kafka_sasl_mechanism": "SCRAM-SHA-512"}),
        ("CLEAR", {**LOGIN, "kafka_cleartext_password": True}),
    ],
)
def test_each_way_in(connect, listener, given):
    assert len(connect(listener, **given)) == 6


@pytest.mark.parametrize(
    ("listener", "given", "fix"),
    [
        ("TLS", {"kafka_tls": True}, "--kafka-ca-file"),
        ("TLS", {}, "--kafka-tls"),
        ("TLS", {"kafka_ca_file": "key"}, "PEM"),
        ("MUTUAL", TRUST, "the certificate"),
        ("SASL", TRUST, "SASL"),
        ("CLEAR", TRUST, "--kafka-tls"),
        ("SASL", {**TRUST, **LOGIN, "kafka_password": "hunter3"}, "--kafka-password"),
        (
            "SASL",
            {**TRUST, **LOGIN, "kafka_username": "x", "kafka_sasl_mechanism": "SCRAM-SHA-512"},
            "--kafka-password",
        ),
    ],
)
def test_a_refusal_names_the_fix_and_no_secret(connect, listener, given, fix):
    with pytest.raises(SetupError, match=fix) as refusal:
        connect(listener, **given)
    assert "hunter" not in str(refusal.value)


def test_a_worker_uses_sasl_and_tls_to_kafka_and_tls_and_a_password_to_redis(
    rig, addresses, pem, tmp_path, cache_dir
):
    port = claim_port()
    tls = [*("--tls-port", str(port), "--tls-auth-clients", "no", "--requirepass", PASSWORD)]
    tls += ["--tls-cert-file", pem / "server", "--tls-key-file", pem / "server"]
    with Redis(tmp_path, cache_dir, options=tls):
        worker = rig.worker(
            brokers=addresses["SASL"],
            kafka_ca_file=pem / "ca",
            kafka_sasl_mechanism="SCRAM-SHA-512",
            redis_url=f"rediss://:{PASSWORD}@127.0.0.1:{port}?ssl_ca_certs={pem / 'ca'}",
            **LOGIN,
        )
        assert rig.judge(b"corrupt")["decision"] == "error"
        until(lambda: rig.judge(b"private words")["cached"])
        until(lambda: sum(rig.committed().values()) > 2)
    assert "hunter" not in worker.log + worker.get("/metrics")[1]
    assert "private" not in worker.log


@pytest.fixture
def locked_down(rig, addresses):
    """Settings for a user who may create no topic, and has only this right on the bank's name."""

    def settings(right):
        bank = uuid.uuid4().hex
        rules = [
            AclBinding("broker", "kafka-cluster", "literal", "User:memetag", "*", "create", "deny"),
            AclBinding("topic", bank, "literal", "User:memetag", "*", right, "allow"),
        ]
        for future in rig.admin.create_acls(rules).values():
            future.result()
        # The controller answers before the broker has heard of them.
        ours = AclBindingFilter("topic", bank, "literal", None, None, "any", "any")
        until(lambda: rig.admin.describe_acls(ours).result())
        login = {"brokers": addresses["CLEAR"], "kafka_cleartext_password": True, **LOGIN}
        return rig.settings | login | {"bank_topic": bank}

    return settings


def test_a_worker_goes_without_a_bank_only_by_the_flag(rig, locked_down):
    given = locked_down("describe")
    refusing = rig.worker(**given)
    until(lambda: refusing.process.status is not None)
    assert refusing.process.status == 2
    assert "Cannot create" in refusing.log and "--no-use-bank" in refusing.log.splitlines()[-1]
    rig.worker(**given, use_bank=False)
    assert rig.judge(b"fine")["decision"] == "allow"


def test_a_worker_that_may_not_make_its_window_names_the_way_out(locked_down):
    given = locked_down("describe")
    settings = WorkerSettings(**given | {"window_topic": given["bank_topic"], "bank_topic": "any"})
    with pytest.raises(SetupError, match=r"Cannot create the topic .*--revision-hours 0"):
        asyncio.run(_prepare_window(settings))


def test_a_refused_login_is_not_blamed_on_the_window(locked_down):
    settings = WorkerSettings(**locked_down("describe") | {"kafka_password": "wrong"})
    with pytest.raises(SetupError, match="Kafka") as refusal:
        asyncio.run(_prepare_window(settings))
    assert "--revision-hours" not in str(refusal.value)


def test_a_bank_that_acls_hide_is_not_taken_for_absent(locked_down):
    settings = WorkerSettings(**locked_down("alter_configs"))
    with pytest.raises(SetupError, match="--no-use-bank"):
        asyncio.run(_prepare_bank(settings))
    with pytest.raises(SetupError, match="no topic"):
        asyncio.run(commands.forget(settings, "0" * 64, use_bank=True))
    assert asyncio.run(commands.forget(settings, "0" * 64, use_bank=False)) == 0


def test_a_bank_whose_retention_cannot_be_read_is_warned_of(rig, locked_down, caplog):
    settings = WorkerSettings(**locked_down("read"))
    rig.admin.create_topics([NewTopic(settings.bank_topic, 1)])[settings.bank_topic].result()
    until(lambda: settings.bank_topic in rig.admin.list_topics(timeout=30).topics)
    asyncio.run(_prepare_bank(settings))
    assert "grant DescribeConfigs" in caplog.text


def test_a_worker_outlives_a_broker_restart(rig, stack):
    ids = [f"post-{n}" for n in range(300)]
    for id in ids:
        rig.post(id, f"sleep 0.02 {id}".encode())
    rig.flush()
    worker = rig.worker()
    until(rig.verdicts)
    stack.kafka.process.stop(grace=0)
    until(lambda: worker.get("/readyz")[0] == 503)
    stack.kafka.start()

    assert {verdict["decision"] for verdict in rig.wait(*ids)} == {"allow"}
    until(lambda: sum(rig.committed().values()) == len(ids))
    until(lambda: worker.get("/readyz")[0] == 200)


def test_a_worker_whose_topic_is_deleted_is_not_healthy(rig):
    worker = rig.worker(stall_timeout=3).ready()
    rig.admin.delete_topics([rig.topics["posts"]])[rig.topics["posts"]].result()
    until(lambda: f"no topic {rig.topics['posts']}" in worker.get("/healthz")[1])
    assert worker.get("/healthz")[0] == 503


def test_a_worker_does_not_idle_beside_a_broker_that_never_answers(rig, stack):
    idle, told = rig.worker(stall_timeout=5, batch_timeout=2), rig.worker()
    idle.ready(), told.ready()
    os.kill(stack.kafka.process.pid, signal.SIGSTOP)
    try:
        assert told.process.stop() == 0
        until(lambda: idle.process.status is not None)
    finally:
        os.kill(stack.kafka.process.pid, signal.SIGCONT)
    assert idle.process.status == 2
    assert "no progress" in idle.log.splitlines()[-1]
