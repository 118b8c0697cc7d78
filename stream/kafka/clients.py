"""Connections to Kafka, and the topics that memetag needs there."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager
from functools import partial
from typing import Any

import aiokafka.client
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRecord, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.helpers import create_ssl_context
from aiokafka.protocol.metadata import MetadataRequest

from memetag.models.errors import MemetagError, SetupError
from memetag.models.post import Source
from memetag.stream.kafka import header_names
from memetag.stream.kafka.group import GroupConsumer
from memetag.stream.kafka.topics import BROKERS_CHOICE, LayoutSettings, Topic, plan
from memetag.stream.settings import MAX_MESSAGE_BYTES, KafkaSettings, WorkerSettings
from memetag.stream.wire.records import Record, moment

_REQUEST_SECONDS = 30
_CONNECT_SECONDS = 10
METADATA_MS = 5000  # a broker that has just started may deny having a topic

_metadata_request = partial(MetadataRequest, allow_auto_topic_creation=False)


def options(settings: KafkaSettings) -> dict[str, Any]:
    """What every aiokafka client takes."""
    # aiokafka has no setting for this, and would have the broker create each topic that it names.
    aiokafka.client.MetadataRequest = _metadata_request
    return {
        "bootstrap_servers": settings.brokers,
        "request_timeout_ms": _REQUEST_SECONDS * 1000,
        **_access(settings),
    }


def _access(settings: KafkaSettings) -> dict[str, Any]:
    protocol = "SSL" if settings.uses_tls else "PLAINTEXT"
    password = settings.kafka_password
    return {
        "client_id": "memetag",
        "security_protocol": f"SASL_{protocol}" if password else protocol,
        "ssl_context": _tls(settings) if settings.uses_tls else None,
        "sasl_mechanism": settings.kafka_sasl_mechanism,
        "sasl_plain_username": settings.kafka_username,
        "sasl_plain_password": password and password.get_secret_value(),
    }


def _tls(settings: KafkaSettings) -> ssl.SSLContext:
    password = settings.kafka_key_password
    try:
        context: ssl.SSLContext = create_ssl_context(
            cafile=settings.kafka_ca_file,
            certfile=settings.kafka_cert_file,
            keyfile=settings.kafka_key_file,
            password=password.get_secret_value() if password else "",  # None would prompt
        )
    except OSError as error:
        raise SetupError(
            f"Cannot load Kafka's TLS files ({error}): check that they are PEM, that the key is "
            "the certificate's, and --kafka-key-password."
        ) from error
    return context


def new_consumer(settings: KafkaSettings, **more: Any) -> AIOKafkaConsumer:
    """It commits nothing by itself, and never sees an aborted transaction."""
    return AIOKafkaConsumer(**_reading(settings) | more)


def new_member(
    settings: WorkerSettings, group: str, *, rebalance_seconds: float = 0, **more: Any
) -> GroupConsumer:
    """The same, in a group whose members get this long to give up their partitions."""
    rebalance_seconds = max(rebalance_seconds, settings.session_timeout)
    membership = {
        "group_id": group,
        "session_timeout_ms": int(settings.session_timeout * 1000),
        "heartbeat_interval_ms": 1000,
        "rebalance_timeout_ms": int(rebalance_seconds * 1000),
        # A request to join is answered only when the slowest member has joined.
        "request_timeout_ms": int(max(_REQUEST_SECONDS, rebalance_seconds + 5) * 1000),
        "metadata_max_age_ms": METADATA_MS,
    }
    return GroupConsumer(**_reading(settings) | membership | more)


def _reading(settings: KafkaSettings) -> dict[str, Any]:
    header_names.tolerate()
    return {
        **options(settings),
        "enable_auto_commit": False,
        "isolation_level": "read_committed",
        "fetch_max_bytes": 16 * 2**20,
        "max_partition_fetch_bytes": 2 * 2**20,  # a larger record still comes, alone
    }


def new_producer(settings: KafkaSettings) -> AIOKafkaProducer:
    # Not idempotent: aiokafka spends a sequence number on a record that the broker refuses as too
    # large, and the broker then refuses all that follow it.
    return AIOKafkaProducer(
        **options(settings), acks="all", max_batch_size=2**16, max_request_size=MAX_MESSAGE_BYTES
    )


def to_record(fetched: ConsumerRecord) -> Record:
    return Record(
        source=Source(topic=fetched.topic, partition=fetched.partition, offset=fetched.offset),
        posted_at=moment(fetched.timestamp),
        key=fetched.key,
        value=fetched.value,
        headers=fetched.headers,
    )


@contextmanager
def explained(settings: KafkaSettings) -> Iterator[None]:
    """Turns Kafka's errors into one line, and takes ours out of a task group's wrapping."""
    try:
        yield
    except Exception as raised:
        error = raised
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, MemetagError | BrokenPipeError):
            raise error from None
        if not isinstance(error, errors.KafkaError):
            raise
        denied = "Authorization" in type(error).__name__
        fix = "grant the access in its ACLs" if denied else "check the broker and its log"
        raise SetupError(f"Kafka at {settings.brokers} failed ({error}): {fix}.") from error


async def partitions(settings: KafkaSettings, topics: Sequence[str]) -> list[TopicPartition]:
    """Every partition of the topics. A missing topic is an error, and is never created."""
    async with _admin(settings) as admin:
        found = await _visible(admin)
    for topic in topics:
        if topic not in found:
            raise SetupError(
                f"Kafka at {settings.brokers} has no topic {topic} that this client may see: "
                "create it, or correct the topic's setting."
            )
    return [TopicPartition(topic, p["partition"]) for topic in topics for p in found[topic]]


async def describe_topics(settings: KafkaSettings, topics: Sequence[str]) -> dict[str, Topic]:
    """Those that exist, as the broker has them now."""
    async with _admin(settings) as admin:
        found = await _visible(admin)
        names = [name for name in topics if name in found]
        responses = await admin.describe_configs([ConfigResource("topic", n) for n in names])
    configs: dict[str, dict[str, str]] = {}
    for code, reason, _, name, entries in (r for each in responses for r in each.resources):
        if code and errors.for_code(code) is not errors.TopicAuthorizationFailedError:
            raise errors.for_code(code)(reason)
        configs[name] = {config: value for config, value, *_ in entries if value is not None}
    return {
        name: Topic(
            name=name,
            partitions=len(found[name]),
            replication=min(len(p["replicas"]) for p in found[name]),
            leaderless=sum(p["leader"] < 0 for p in found[name]),
            configs=configs[name],
        )
        for name in names
    }


async def is_absent(settings: KafkaSettings, topic: str) -> bool:
    """False if it exists or may: Kafka denies a client with no right on a name, topic or none."""
    code: int = (await _bootstrap(settings, [topic])).topics[0][0]
    return errors.for_code(code) is errors.UnknownTopicOrPartitionError


async def check_brokers(settings: KafkaSettings) -> int:
    """Tries each at the address that it advertises, which clients go on to use. Counts them."""
    brokers = (await _bootstrap(settings)).brokers
    for _, host, port, *_ in brokers:
        try:
            await _greet(settings, host, port)
        except (OSError, errors.KafkaError) as error:
            raise SetupError(
                f"Kafka at {settings.brokers} sends clients to {host}:{port}, which cannot be "
                "reached from here: correct the broker's advertised.listeners, or the route."
            ) from error
    return len(brokers)


async def create_topics(
    settings: KafkaSettings, topics: Sequence[str], layout: LayoutSettings | None = None
) -> list[str]:
    """Create those that are missing, and leave the others as they are. Returns their names."""
    layout = layout or LayoutSettings.model_construct()
    async with _admin(settings) as admin:
        missing = sorted(set(topics) - set(await admin.list_topics()))
        if not missing:
            return []
        response = await admin.create_topics([_new(plan(settings, n, layout)) for n in missing])
        for name, code, reason in response.topic_errors:
            if code and errors.for_code(code) is not errors.TopicAlreadyExistsError:
                cause = errors.for_code(code)
                fix = "create it, or correct the topic's setting"
                if cause is errors.InvalidReplicationFactorError:
                    fix = "give `memetag topics create` a lower --replication"
                raise SetupError(
                    f"Cannot create the topic {name} ({reason or cause.message}): {fix}."
                )
        # Brokers hear of a topic a moment after the controller has made it, and serve it later yet.
        for _ in range(_REQUEST_SECONDS * 10):
            if set(missing) <= set(await admin.list_topics()):
                break
            await asyncio.sleep(0.1)
    async with new_consumer(settings) as consumer:
        await consumer.end_offsets(await partitions(settings, missing))
    return missing


def _new(topic: Topic) -> NewTopic:
    # aiokafka takes the broker's choice only beside an empty assignment, and a number only without.
    assignment: object = {} if BROKERS_CHOICE in (topic.partitions, topic.replication) else None
    return NewTopic(topic.name, topic.partitions, topic.replication, assignment, topic.configs)


async def _visible(admin: AIOKafkaAdminClient) -> dict[str, list[dict[str, Any]]]:
    # Asked for a topic by name, the admin client would still have the broker create it.
    return {topic["topic"]: topic["partitions"] for topic in await admin.describe_topics()}


@asynccontextmanager
async def _admin(settings: KafkaSettings) -> AsyncIterator[AIOKafkaAdminClient]:
    await _bootstrap(settings)
    admin = AIOKafkaAdminClient(**options(settings))
    try:
        await admin.start()
        yield admin
    finally:
        await admin.close()


async def _bootstrap(settings: KafkaSettings, topics: Sequence[str] = ()) -> Any:
    """aiokafka's clients say only "Unable to bootstrap", whatever the cause."""
    for host, port, _ in collect_hosts(settings.brokers):
        try:
            return await _greet(settings, host, port, topics)
        except (OSError, errors.KafkaError) as error:
            problem = _diagnose(error, settings)
    raise SetupError(f"Cannot connect to Kafka at {settings.brokers}: {problem}.")


async def _greet(settings: KafkaSettings, host: str, port: int, topics: Sequence[str] = ()) -> Any:
    """One broker's metadata, with only these topics'."""
    request = _metadata_request(list(topics))
    timeout = _CONNECT_SECONDS * 1000
    connecting = create_conn(host, port, request_timeout_ms=timeout, **_access(settings))
    with closing(await connecting) as connection:
        return await connection.send(request)  # a login may be missed only now


def _diagnose(error: Exception, settings: KafkaSettings) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message}); check --kafka-ca-file"
    if isinstance(error, errors.UnsupportedSaslMechanismError | errors.IllegalSaslStateError):
        return f"it does not take {settings.kafka_sasl_mechanism}; check --kafka-sasl-mechanism"
    if isinstance(error, errors.BrokerResponseError):
        return "it refused the login; check --kafka-username and --kafka-password"
    if isinstance(error, errors.KafkaError | ssl.SSLError | ConnectionResetError):
        return "it hung up; check that --kafka-tls, the certificate and SASL suit this port"
    return "nothing answers there; check --brokers, or start a local one with `memetag dev`"
