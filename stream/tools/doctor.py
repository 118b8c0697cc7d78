"""Checks what a worker needs. A check that fails stops only those that depend on it."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeVar

from redis.exceptions import AuthenticationError, RedisError, ResponseError

from memetag.models.bundles.registry import Registry, chosen_bundle
from memetag.models.errors import BadPost, MemetagError, SetupError
from memetag.models.job import Job
from memetag.models.policy import Policy
from memetag.models.post import Content
from memetag.stream.inference import cache
from memetag.stream.kafka import clients as kafka
from memetag.stream.settings import WorkerSettings
from memetag.stream.tools.doctor_topics import Level, judge_topic

_PATIENCE_SECONDS = 10

T = TypeVar("T")


@dataclass(frozen=True)
class Finding:
    """A fault stops a worker or loses something. A warning may be a choice."""

    level: Level
    subject: str
    text: str


def examine(settings: WorkerSettings, canary: bytes | None = None) -> Iterator[Finding]:
    """Changes nothing on a server. With a `canary`, it also loads the models and judges that."""
    checks: dict[str, Callable[[WorkerSettings], Iterator[Finding]]] = {
        "kafka": _kafka,
        "redis": _redis,
        "registry": _registry,
        "bundle": _bundle,
        "policy": _policy,
        "device": _device,
    }
    if canary:
        checks["models"] = lambda settings: _models(settings, canary)
    told = set()
    for subject, check in checks.items():
        try:
            yield from check(settings)
        except MemetagError as error:
            if str(error) not in told:  # a broken registry also fails the bundle and the models
                yield Finding("fault", subject, str(error))
            told.add(str(error))


def _kafka(settings: WorkerSettings) -> Iterator[Finding]:
    def ask(question: Coroutine[None, None, T]) -> T:
        with kafka.explained(settings):
            return _in_time(question, f"Kafka at {settings.brokers}", "--brokers and --kafka-tls")

    brokers = ask(kafka.check_brokers(settings))
    yield Finding("ok", "kafka", f"{settings.brokers}, brokers {brokers}")
    bank, with_bank = settings.bank_topic, settings.use_bank
    if with_bank and not settings.bank_required and ask(kafka.is_absent(settings, bank)):
        with_bank = False
        risk = "A worker that cannot make it applies no moderator's decision"
        fix = "Run `memetag topics create`"
        yield Finding("warning", "topic", f"{bank}: does not exist. {risk}. {fix}.")
    names = settings.topics if with_bank else [settings.posts_topic, *settings.outputs]
    found = ask(kafka.describe_topics(settings, names))
    for name in names:
        for level, text in judge_topic(settings, found.get(name), brokers):
            yield Finding(level, "topic", f"{name}: {text}")


def _redis(settings: WorkerSettings) -> Iterator[Finding]:
    redis = cache.connect(settings)
    given = redis.connection_pool.connection_kwargs  # the URL itself may hold a password
    where = given.get("path") or f"{given.get('host')}:{given.get('port', 6379)}"

    def masked(error: Exception) -> str:
        # A server that does not know a command quotes its arguments, even those of AUTH.
        return str(error).replace(given.get("password") or "***", "***").rstrip(".")

    async def memory() -> dict[str, Any] | None:
        async with aclosing(redis):
            # Only a write shows a replica, a full memory or a missing right. XX stores nothing.
            await redis.set("memetag:doctor", b"", xx=True, ex=1)
            try:
                return dict(await redis.info("memory"))
            except ResponseError:  # hosted servers and ACLs often withhold INFO
                return None

    try:
        info = _in_time(memory(), f"Redis at {where}", "--redis-url")
    except AuthenticationError:
        raise SetupError(f"Redis at {where} refuses the login: check --redis-url.") from None
    except ResponseError as error:
        raise SetupError(
            f"Redis at {where} refuses a command ({masked(error)}): name a primary that has "
            "room, and a user who may read and write memetag:*."
        ) from error
    except (RedisError, OSError) as error:
        raise SetupError(
            f"Cannot connect to Redis at {where} ({masked(error)}): check --redis-url. "
            "Workers judge without it, but read every repost again."
        ) from error
    if info is None or "maxmemory" not in info:
        yield Finding("warning", "redis", f"{where} hides its limits. Check that it has maxmemory.")
    elif not info["maxmemory"] or info.get("maxmemory_policy") == "noeviction":
        fix = "Set maxmemory, and maxmemory-policy allkeys-lru."
        yield Finding("warning", "redis", f"{where} never makes room for new entries. {fix}")
    else:
        used = f"{info['used_memory'] / 2**20:.0f} of {info['maxmemory'] / 2**20:.0f} MiB used"
        yield Finding("ok", "redis", f"{where}, {used}")


def _registry(settings: WorkerSettings) -> Iterator[Finding]:
    if not settings.registry:
        return
    registry = Registry(settings.registry)
    state = registry.state()
    if state.shadow:
        registry.open(state.shadow)
    pointers = f"current {state.current or 'default'}, shadow {state.shadow or 'none'}"
    yield Finding("ok", "registry", f"{registry.root}, {pointers}")
    if settings.model:
        yield Finding("warning", "registry", "--model wins over it, so promotions have no effect.")


def _bundle(settings: WorkerSettings) -> Iterator[Finding]:
    bundle = chosen_bundle(settings)
    detectors = ", ".join(spec.name for spec in bundle.manifest.detectors)
    yield Finding("ok", "bundle", f"{bundle.name}, with {detectors}")


def _policy(settings: WorkerSettings) -> Iterator[Finding]:
    policy = Policy.of(settings, chosen_bundle(settings).manifest.thresholds)
    limits = [
        f"{action} {score} from {threshold:.3g}"
        for action, thresholds in (("review", policy.review), ("block", policy.block))
        for score, threshold in thresholds.items()
    ]
    yield Finding("ok", "policy", ", ".join(limits if policy.block else [*limits, "never block"]))


def _device(settings: WorkerSettings) -> Iterator[Finding]:
    import torch  # seconds, so it comes after the servers' findings are out

    from memetag.models.runtime.device import Runtime

    runtime = Runtime.choose(settings)
    name = torch.cuda.get_device_name() if runtime.device == "cuda" else "cpu"
    yield Finding("ok", "device", f"{name}, threads {runtime.threads}")


def _models(settings: WorkerSettings, canary: bytes) -> Iterator[Finding]:
    from memetag.models.pipeline import Pipeline

    (outcome,) = Pipeline.load(settings).assess([Job(content=Content(image=canary))])
    if isinstance(outcome, BadPost) or not outcome.assessment.text:
        raise SetupError("The models cannot read a sample meme: empty --cache-dir, and try again.")
    yield Finding("ok", "models", "loaded, and judged a sample meme")


def _in_time(question: Coroutine[None, None, T], server: str, flags: str) -> T:
    try:
        return asyncio.run(asyncio.wait_for(question, _PATIENCE_SECONDS))
    except TimeoutError:
        raise SetupError(
            f"{server} gave no answer in {_PATIENCE_SECONDS} s: check {flags}, and any firewall."
        ) from None
