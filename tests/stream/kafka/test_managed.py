"""Tokens and limits on topics, against a broker with the plug-ins of `Managed.java`."""

import asyncio
import json
import os
import subprocess
import uuid
from pathlib import Path

import pytest
from identity import IdentityProvider
from kafka_rig import until

from memetag.local import programs
from memetag.local.process import LOOPBACK, claim_port
from memetag.local.servers import Kafka, Redis
from memetag.local.stack import Stack
from memetag.models.errors import SetupError
from memetag.stream import tokens
from memetag.stream.kafka.clients import check_brokers
from memetag.stream.kafka.topics import create_topics, describe_topics
from memetag.stream.settings import KafkaSettings

ROLES = ("posts", "verdicts", "flagged", "dead_letters", "retries", "feedback", "bank")
BEARER = {"kafka_sasl_mechanism": "OAUTHBEARER", "kafka_cleartext_password": True}


@pytest.fixture(scope="module")
def provider():
    with IdentityProvider(seconds=2) as provider:
        yield provider


@pytest.fixture(scope="module")
def addresses():
    return {name: f"{LOOPBACK}:{claim_port()}" for name in ("Oidc", "Iam")}


@pytest.fixture(scope="module")
def stack(cache_dir, tmp_path_factory, provider, addresses):
    folder, jars = tmp_path_factory.mktemp("managed"), programs.kafka_jars(cache_dir) / "*"
    javac = programs.java(cache_dir).resolve().with_name("javac")
    if not javac.exists():
        javac = programs.from_conda_forge("openjdk=21", cache_dir) / "lib/jvm/bin/javac"
    source = Path(__file__).with_name("Managed.java")
    flags = ["-J-XX:TieredStopAtLevel=1", "-proc:none", "--release", "17", "-cp", jars]
    subprocess.run([javac, *flags, "-d", folder, source], check=True)
    (keys := folder / "keys.json").write_text(json.dumps(provider.keys))
    properties = {
        "create.topic.policy.class.name": "Managed$Policy",
        "listeners": ",".join(f"{name.upper()}://{at}" for name, at in addresses.items()),
        "listener.security.protocol.map": (
            "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,OIDC:SASL_PLAINTEXT,IAM:SASL_PLAINTEXT"
        ),
        "sasl.enabled.mechanisms": "OAUTHBEARER",
        "sasl.oauthbearer.jwks.endpoint.url": keys.as_uri(),
        "sasl.oauthbearer.expected.audience": "kafka",
        "sasl.oauthbearer.clock.skew.seconds": 0,
        "connections.max.reauth.ms": 3_600_000,  # so a connection ends with its token
    }
    module = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required;"
    for name in addresses:
        prefix = f"listener.name.{name.lower()}.oauthbearer.sasl"
        properties[f"{prefix}.jaas.config"] = module
        properties[f"{prefix}.server.callback.handler.class"] = f"Managed${name}"
    options = [
        *("-cp", f"{jars}{os.pathsep}{folder}"),
        f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={keys.as_uri()}",
    ]
    with (
        Redis(folder, cache_dir) as redis,
        Kafka(folder, cache_dir, properties=properties, java_options=options) as kafka,
    ):
        settings = KafkaSettings(brokers=kafka.address)
        yield Stack(folder=folder, kafka=kafka, redis=redis, settings=settings)


@pytest.fixture
def oidc(stack, provider, addresses):
    extensions = {"kafka_sasl_extensions": "logicalCluster=lkc-1,identityPoolId=pool-2"}
    return {"brokers": addresses["Oidc"], **BEARER, **extensions, **provider.settings}


@pytest.fixture
def iam(stack, addresses, monkeypatch, tmp_path):
    """With made-up credentials, and nowhere else to look for any."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "MADEUPKEY")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    tokens.from_aws.cache_clear()
    return {"brokers": addresses["Iam"], **BEARER, "kafka_aws_region": "eu-west-1"}


def topics_on(service):
    prefix = f"{service}.{uuid.uuid4().hex[:8]}"
    return {f"{role}_topic": f"{prefix}.{role}" for role in ROLES}


def test_topics_take_the_largest_records_that_the_cluster_allows(stack, run_memetag):
    names = topics_on("cloud")
    flags = [f"--{setting.replace('_', '-')}={name}" for setting, name in names.items()]
    result = run_memetag("topics", "create", "--brokers", stack.kafka.address, *flags)
    assert result.returncode == 0 and "differs" not in result.stdout

    found = asyncio.run(describe_topics(stack.settings, list(names.values())))
    limited = {name for name, topic in found.items() if topic.max_message_bytes == 8 * 2**20}
    assert limited == {
        names[f"{r}_topic"] for r in ("posts", "retries", "dead_letters", "feedback")
    }
    assert len(result.stderr.splitlines()) == len(limited)
    assert all(f"{name}: using 8388608, the most it allows" in result.stderr for name in limited)
    assert {topic.configs["segment.ms"] for topic in found.values()} == {"86400000"}


def test_a_config_that_the_cluster_keeps_to_itself_is_left_to_it(stack, caplog):
    settings = KafkaSettings(brokers=stack.kafka.address, **topics_on("serverless"))
    names = [settings.flagged_topic, settings.bank_topic]
    asyncio.run(create_topics(settings, names))
    flagged, bank = asyncio.run(describe_topics(settings, names)).values()
    assert (flagged.retention.days, bank.cleanup) == (30, {"compact"})
    assert f"refuses segment.ms=86400000 for {bank.name}: using its default" in caplog.text


def test_a_bank_is_never_made_without_compaction(stack):
    settings = KafkaSettings(brokers=stack.kafka.address, **topics_on("plain"))
    with pytest.raises(SetupError, match="No compaction on this plan"):
        asyncio.run(create_topics(settings, [settings.bank_topic]))


def test_a_worker_outlives_its_tokens_and_an_outage_of_their_provider(rig, oidc, provider):
    retries = topics_on("cloud")["retries_topic"]
    worker = rig.worker(**oidc, retries_topic=retries, log_level="debug").ready()
    assert f"{retries}: using 8388608" in worker.log
    enough = len(provider.issued) + 2
    while len(provider.issued) < enough:
        assert rig.judge(b"harm")["decision"] == "review"

    provider.down = True
    until(lambda: "answers 503" in worker.log)
    rig.post("late", b"harm")
    provider.down = False
    sha256 = rig.wait("late")[0]["sha256"]
    rig.feedback(sha256=sha256, decision="allow")
    until(lambda: rig.judge(b"harm")["decision"] == "allow")
    until(lambda: sum(rig.committed().values()) == len(rig.verdicts()))
    assert worker.process.stop() == 0
    assert not any(secret in worker.log for secret in ("hunter2", *provider.issued))


def test_a_client_logs_in_with_iam(iam):
    assert asyncio.run(check_brokers(KafkaSettings(**iam))) == 1


@pytest.mark.parametrize(
    ("given", "fix"),
    [
        ({"oauth_client_secret": "hunter3"}, "401 invalid_client: check --oauth-client-id"),
        ({"oauth_audience": "another"}, "refused the token; .* --oauth-audience"),
        ({"kafka_sasl_extensions": None}, "refused the token; .* --kafka-sasl-extensions"),
        ({"oauth_token_url": "closed"}, "cannot be reached .* --oauth-token-url"),
    ],
)
def test_a_refused_token_names_the_fix_and_no_secret(oidc, given, fix):
    if "oauth_token_url" in given:
        given = {"oauth_token_url": f"http://{LOOPBACK}:{claim_port()}/token"}
    with pytest.raises(SetupError, match=fix) as refusal:
        asyncio.run(check_brokers(KafkaSettings(**oidc | given)))
    assert "hunter" not in str(refusal.value)


def test_a_failed_iam_login_names_the_fix(iam, monkeypatch):
    with pytest.raises(SetupError, match="refused the login; check --kafka-aws-region"):
        asyncio.run(check_brokers(KafkaSettings(**iam | {"kafka_aws_region": "us-east-1"})))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(SetupError, match="no usable AWS credentials"):
        asyncio.run(check_brokers(KafkaSettings(**iam)))
