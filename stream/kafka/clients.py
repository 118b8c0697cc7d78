"""Clients of Kafka, and what to tell an operator when they fail."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager, closing
from typing import Any, TypeVar

from aiokafka import AIOKafkaProducer, ConsumerRecord, TopicPartition, errors
from aiokafka.abc import AbstractTokenProvider
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.helpers import create_ssl_context

from memetag.models.errors import MemetagError, SetupError
from memetag.models.post import Source
from memetag.stream import logs, tokens
from memetag.stream.kafka.group import GroupConsumer
from memetag.stream.kafka.hooks import KafkaConsumer, metadata_request, patch_aiokafka
from memetag.stream.settings import MAX_MESSAGE_BYTES, KafkaSettings, WorkerSettings
from memetag.stream.wire.records import Record, moment

REQUEST_SECONDS = 30
_CONNECT_SECONDS = 10
METADATA_MS = 5000  # a broker that has just started may deny having a topic

T = TypeVar("T")


def _options(settings: KafkaSettings) -> dict[str, Any]:
    """What every aiokafka client takes."""
    basics = {"bootstrap_servers": settings.brokers, "request_timeout_ms": REQUEST_SECONDS * 1000}
    return basics | _access(settings)


def _access(settings: KafkaSettings) -> dict[str, Any]:
    patch_aiokafka()
    protocol = "SSL" if settings.uses_tls else "PLAINTEXT"
    password = settings.kafka_password
    bearer = _Bearer(settings) if settings.kafka_sasl_mechanism == "OAUTHBEARER" else None
    return {
        "client_id": "memetag",
        "security_protocol": f"SASL_{protocol}" if password or bearer else protocol,
        "ssl_context": _tls(settings) if settings.uses_tls else None,
        "sasl_mechanism": settings.kafka_sasl_mechanism,
        "sasl_plain_username": settings.kafka_username,
        "sasl_plain_password": password and password.get_secret_value(),
        "sasl_oauth_token_provider": bearer,
    }


class NoConnection(SetupError):
    """No broker would talk to us, so no topic is to blame."""


class _NoToken(errors.KafkaConnectionError):  # type: ignore[misc]
    """To aiokafka, a connection that failed: it logs that, and tries again."""


class _Bearer(AbstractTokenProvider):  # type: ignore[misc]
    """Asked for each new connection. A broker closes one whose token has expired."""

    def __init__(self, settings: KafkaSettings) -> None:
        region, extensions = settings.kafka_aws_region, settings.kafka_sasl_extensions
        self._tokens = tokens.from_aws(region) if region else tokens.from_oidc(settings)
        self._extensions = extensions.split(",") if extensions else []

    async def token(self) -> str:
        try:
            return await self._tokens.get()
        except SetupError as error:
            raise _NoToken(str(error)) from None

    def extensions(self) -> dict[str, str]:
        return dict(pair.split("=", 1) for pair in self._extensions)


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


def new_consumer(settings: KafkaSettings, **more: Any) -> KafkaConsumer:
    """It commits nothing by itself, and never sees an aborted transaction."""
    return KafkaConsumer(**_reading(settings) | more)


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
        "request_timeout_ms": int(max(REQUEST_SECONDS, rebalance_seconds + 5) * 1000),
        "metadata_max_age_ms": METADATA_MS,
    }
    return GroupConsumer(**_reading(settings) | membership | more)


def _reading(settings: KafkaSettings) -> dict[str, Any]:
    return {
        **_options(settings),
        "enable_auto_commit": False,
        "isolation_level": "read_committed",
        "fetch_max_bytes": 16 * 2**20,
        "max_partition_fetch_bytes": 2 * 2**20,  # a larger record still comes, alone
    }


def new_producer(settings: KafkaSettings) -> AIOKafkaProducer:
    # Not idempotent: aiokafka spends a sequence number on a record that the broker refuses as too
    # large, and the broker then refuses all that follow it. Batches are small, since a topic's
    # size limit applies to a whole batch.
    return AIOKafkaProducer(
        **_options(settings), acks="all", max_batch_size=2**16, max_request_size=MAX_MESSAGE_BYTES
    )


def to_record(fetched: ConsumerRecord) -> Record:
    return Record(
        source=Source(topic=fetched.topic, partition=fetched.partition, offset=fetched.offset),
        posted_at=moment(fetched.timestamp),
        key=fetched.key,
        value=fetched.value,
        headers=fetched.headers,
    )


async def record_at(consumer: KafkaConsumer, source: Source) -> Record | None:
    """None if Kafka has deleted it. `consumer` is in no group, and resets no offset."""
    partition = TopicPartition(source.topic, source.partition)
    if consumer.assignment() != {partition}:
        consumer.assign([partition])
    consumer.seek(partition, source.offset)
    try:
        record = to_record(await consumer.getone())
    except errors.OffsetOutOfRangeError:
        return None
    return record if record.source == source else None


def run(settings: KafkaSettings, work: Coroutine[None, None, T]) -> T:
    """Turns Kafka's errors into one line, and takes ours out of a task group's wrapping."""
    logs.quieten()
    try:
        return asyncio.run(work)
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


@asynccontextmanager
async def new_admin(settings: KafkaSettings) -> AsyncIterator[AIOKafkaAdminClient]:
    await _bootstrap(settings)
    admin = AIOKafkaAdminClient(**_options(settings))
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
        except _NoToken as error:
            raise SetupError(error.args[0]) from None
        except (OSError, errors.KafkaError) as error:
            problem = _diagnose(error, settings)
    raise NoConnection(f"Cannot connect to Kafka at {settings.brokers}: {problem}.")


async def _greet(settings: KafkaSettings, host: str, port: int, topics: Sequence[str] = ()) -> Any:
    """One broker's metadata, with only these topics'."""
    request = metadata_request(list(topics))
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
        if settings.kafka_aws_region:
            return "it refused the login; check --kafka-aws-region, and kafka-cluster:Connect"
        if settings.kafka_sasl_mechanism == "OAUTHBEARER":
            flags = "--oauth-scope, --oauth-audience and --kafka-sasl-extensions"
            return f"it refused the token; check {flags}"
        return "it refused the login; check --kafka-username and --kafka-password"
    if isinstance(error, errors.KafkaError | ssl.SSLError | ConnectionResetError):
        return "it hung up; check that --kafka-tls, the certificate and SASL suit this port"
    return "nothing answers there; check --brokers, or start a local one with `memetag dev`"
