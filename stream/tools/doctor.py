"""Checks what a worker needs. A check that fails stops only those that depend on it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing
from typing import Any, TypeVar

from redis.asyncio import RedisCluster
from redis.exceptions import AuthenticationError, ResponseError

from memetag.models.bundles.registry import Registry, chosen_bundle
from memetag.models.errors import BadPost, MemetagError, SetupError
from memetag.models.job import Job
from memetag.models.judge import Judge
from memetag.models.opinion.trial import try_endpoint
from memetag.models.post import Content
from memetag.stream.inference import cache
from memetag.stream.kafka import clients
from memetag.stream.kafka.clients import check_brokers
from memetag.stream.kafka.topics import Topic, describe_topics, holds_images, size_limit
from memetag.stream.settings import TopicSettings, WorkerSettings, in_clear
from memetag.stream.tools.path_checks import Level, Remark, check_paths
from memetag.stream.wire.codecs import Codec

_PATIENCE_SECONDS = 10
_VERDICT_BYTES = 1_000_000  # the largest verdict, or dead letter without its image

T = TypeVar("T")


def examine(settings: WorkerSettings, canary: bytes | None) -> Iterator[tuple[Level, str, str]]:
    """Each remark's level, subject and text. It changes nothing on a server.

    With a `canary`, it also loads the models and judges that.
    """
    checks: dict[str, Callable[[WorkerSettings], Iterator[Remark]]] = {
        "kafka": _kafka,
        "topic": _topics,
        "redis": _redis,
        "schemas": _schemas,
        "paths": _paths,
        "registry": _registry,
        "bundle": _bundle,
        "policy": _policy,
        "opinion": _second_opinion,
        "device": _device,
    }
    if canary:
        checks["models"] = lambda settings: _models(settings, canary)
    faults: dict[str, str] = {}
    for subject, check in checks.items():
        if subject in ("topic", "paths") and faults.keys() & {"kafka", "topic", "schemas"}:
            continue
        try:
            yield from ((level, subject, text) for level, text in check(settings))
        except MemetagError as error:
            if str(error) not in faults.values():  # a broken registry also fails the bundle
                yield "fault", subject, str(error)
            faults[subject] = str(error)


def _kafka(settings: WorkerSettings) -> Iterator[Remark]:
    yield "ok", f"{settings.brokers}, brokers {_ask_kafka(settings, check_brokers(settings))}"


def _topics(settings: WorkerSettings) -> Iterator[Remark]:
    brokers = _ask_kafka(settings, check_brokers(settings))
    found = _ask_kafka(settings, describe_topics(settings, settings.topics_in_use))
    for name in settings.topics_in_use:
        for level, text in check_topic(settings, found.get(name), brokers):
            yield level, f"{name}: {text}"


def check_topic(settings: TopicSettings, topic: Topic | None, brokers: int) -> list[Remark]:
    """Only what would harm a worker. Much may differ from memetag's own settings."""
    if topic is None:
        fix = "Run `memetag topics create`, or correct its setting."
        return [("fault", f"is missing, or hidden by ACLs. {fix}")]
    remarks = list(_layout(settings, topic, brokers))
    if topic.configs:
        remarks += [*_size(settings, topic), *_keeping(settings, topic)]
    else:
        remarks.append(("warning", "its limits cannot be read. Grant DescribeConfigs on it."))
    return remarks or [("ok", str(topic))]


def _layout(settings: TopicSettings, topic: Topic, brokers: int) -> Iterator[Remark]:
    if topic.leaderless:
        yield "fault", f"{topic.leaderless} partitions have no leader. Start their brokers."
    if topic.replication == 1 and brokers > 1:
        yield "warning", "has one copy, which a lost broker takes with it. Add replicas."
    if topic.name == settings.posts_topic and topic.partitions == 1:
        yield "warning", "has one partition, so only one worker can read it. Add partitions."


def _size(settings: TopicSettings, topic: Topic) -> Iterator[Remark]:
    has, wanted = topic.max_message_bytes, size_limit(settings, topic.name)
    told = f"takes records of only {has:,} bytes"
    inputs = (settings.posts_topic, settings.feedback_topic)  # their limit is the producer's affair
    if has < _VERDICT_BYTES and topic.name not in inputs:
        yield "fault", f"{told}. Set max.message.bytes={wanted}."
    elif has < wanted and holds_images(settings, topic.name):
        fix = f"set max.message.bytes={wanted} if the cluster allows it, or post links"
        yield "warning", f"{told}. For the largest images, {fix}."


def _keeping(settings: TopicSettings, topic: Topic) -> Iterator[Remark]:
    if topic.name == settings.bank_topic:
        if topic.deletes:
            yield "fault", "retention deletes moderators' decisions. Set cleanup.policy=compact."
        elif topic.compaction_lag is None:
            fix = "Set cleanup.policy=compact and max.compaction.lag.ms."
            yield "warning", f"a removed entry may stay on disk. {fix}"
    elif "compact" in topic.cleanup and holds_images(settings, topic.name):
        yield "fault", "compaction drops records that share a key. Set cleanup.policy=delete."
    elif topic.retention is None:
        yield "warning", "keeps records for ever. Set cleanup.policy=delete and retention.ms."
    elif topic.name == settings.posts_topic and topic.limited_in_size:
        yield "warning", "a backlog over retention.bytes is deleted unjudged. Check that it fits."
    elif topic.name == settings.window and (
        topic.limited_in_size
        or topic.retention.total_seconds() + 1 < settings.revision_hours * 3600
    ):
        fix = "Raise retention.ms to match, and set retention.bytes=-1."
        yield "warning", f"may delete posts within --revision-hours, unrevised. {fix}"


def _paths(settings: WorkerSettings) -> Iterator[Remark]:
    if _ask_kafka(settings, describe_topics(settings, [settings.posts_topic])):
        yield from clients.run(settings, check_paths(settings))


def _redis(settings: WorkerSettings) -> Iterator[Remark]:
    connection = cache.Connection(settings)
    given = connection.given  # the URL itself may hold a password
    where = given.get("path") or f"{given.get('host')}:{given.get('port', 6379)}"

    def masked(error: Exception) -> str:
        # A server that does not know a command quotes its arguments, even those of AUTH.
        return str(error).replace(given.get("password") or "***", "***").rstrip(".")

    async def memory() -> dict[str, dict[str, Any]]:
        """By server: in a cluster, each primary."""
        async with aclosing(connection):
            redis = await connection.client()
            # Only a write shows a replica, a full memory or a missing right. XX stores nothing.
            await redis.set("memetag:doctor", b"", xx=True, ex=1)
            try:
                if not isinstance(redis, RedisCluster):
                    return {where: await redis.info("memory")}
                return {
                    f"{node.name} in a cluster": await redis.info("memory", target_nodes=node)
                    for node in redis.get_primaries()
                }
            except ResponseError:  # hosted servers and ACLs often withhold INFO
                return {where: {}}

    try:
        servers = asyncio.run(_in_time(memory(), f"Redis at {where}", "--redis-url"))
    except AuthenticationError:
        raise SetupError(f"Redis at {where} refuses the login: check --redis-url.") from None
    except ResponseError as error:
        raise SetupError(
            f"Redis at {where} refuses a command ({masked(error)}): name a primary that has "
            "room, and a user who may read and write memetag:*."
        ) from error
    except cache.FAILURES as error:
        raise SetupError(
            f"Cannot connect to Redis at {where} ({masked(error)}): check --redis-url. "
            "Workers judge without it, but read every repost again."
        ) from error
    for name, info in servers.items():
        yield from _redis_memory(name, info)


def _redis_memory(where: str, info: dict[str, Any]) -> Iterator[Remark]:
    if "maxmemory" not in info:
        yield "warning", f"{where} hides its limits. Check that it has maxmemory."
    elif not info["maxmemory"] or info.get("maxmemory_policy") == "noeviction":
        fix = "Set maxmemory, and maxmemory-policy allkeys-lru."
        yield "warning", f"{where} never makes room for new entries. {fix}"
    else:
        used = f"{info['used_memory'] / 2**20:.0f} of {info['maxmemory'] / 2**20:.0f} MiB used"
        yield "ok", f"{where}, {used}"


def _schemas(settings: WorkerSettings) -> Iterator[Remark]:
    if settings.schema_registry_url:
        asyncio.run(Codec(settings).schemas.check())
        yield "ok", f"{settings.schema_registry_url}, for {settings.wire_format}"


def _registry(settings: WorkerSettings) -> Iterator[Remark]:
    if not settings.registry:
        return
    registry = Registry(settings.registry)
    state = registry.state()
    if state.shadow:
        registry.open(state.shadow)
    pointers = f"current {state.current or 'default'}, shadow {state.shadow or 'none'}"
    yield "ok", f"{registry.root}, {pointers}"
    if settings.model:
        yield "warning", "--model wins over it, so promotions have no effect."


def _bundle(settings: WorkerSettings) -> Iterator[Remark]:
    bundle = chosen_bundle(settings)
    detectors = ", ".join(spec.name for spec in bundle.manifest.detectors)
    yield "ok", f"{bundle.name}, with {detectors}"


def _policy(settings: WorkerSettings) -> Iterator[Remark]:
    policy = Judge.of(chosen_bundle(settings), settings).policy
    limits = [
        f"{action} {score} from {threshold:.3g}"
        for action, thresholds in (("review", policy.review), ("block", policy.block))
        for score, threshold in thresholds.items()
    ]
    yield "ok", ", ".join(limits if policy.block else [*limits, "never block"])


def _second_opinion(settings: WorkerSettings) -> Iterator[Remark]:
    if not (url := settings.second_opinion_url):
        return
    answer, seconds = asyncio.run(try_endpoint(settings))
    gives = f"gives a harmless sample a chance of {answer.chance:g}, in {seconds:.1f} s"
    level: Level = "ok" if answer.chance < 0.5 else "warning"
    yield level, f"{settings.second_opinion_model} at {url} {gives}"
    if in_clear(url):
        yield "warning", "pictures and any key travel unencrypted. Use https."


def _device(settings: WorkerSettings) -> Iterator[Remark]:
    from memetag.models.runtime.device import Runtime

    runtime = Runtime.choose(settings)
    name = runtime.device
    if name == "cuda":
        import torch

        name = torch.cuda.get_device_name()
    yield "ok", f"{name}, threads {runtime.threads}"


def _models(settings: WorkerSettings, canary: bytes) -> Iterator[Remark]:
    from memetag.models.pipeline import Pipeline
    from memetag.models.runtime.device import Runtime

    pipeline = Pipeline.load(settings)
    if pipeline.runtime.device != Runtime.choose(settings).device:
        yield "warning", "on the CPU, since the card failed its check. --device cuda says why."
    (outcome,) = pipeline.assess([Job(content=Content(image=canary))])
    if isinstance(outcome, BadPost) or not outcome.assessment.text:
        raise SetupError("The models cannot read a sample meme: empty --cache-dir, and try again.")
    yield "ok", "loaded, and judged a sample meme"


def _ask_kafka(settings: WorkerSettings, question: Awaitable[T]) -> T:
    server = f"Kafka at {settings.brokers}"
    return clients.run(settings, _in_time(question, server, "--brokers and --kafka-tls"))


async def _in_time(question: Awaitable[T], server: str, flags: str) -> T:
    try:
        return await asyncio.wait_for(question, _PATIENCE_SECONDS)
    except TimeoutError:
        raise SetupError(
            f"{server} gave no answer in {_PATIENCE_SECONDS} s: check {flags}, and any firewall."
        ) from None
