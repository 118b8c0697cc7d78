"""Starts the parts of a worker, and stops them in order."""

import asyncio
import ctypes
import faulthandler
import gc
import logging
import platform
import signal
from contextlib import AsyncExitStack, aclosing, suppress
from typing import TypeVar

from aiokafka import AIOKafkaProducer

from memetag.models.errors import SetupError
from memetag.stream import logs, metrics
from memetag.stream.agents import Posts, faust_app
from memetag.stream.bank.feedback import FeedbackReader
from memetag.stream.cases.cases import Cases
from memetag.stream.cases.changes import LoggedReplica
from memetag.stream.cases.publisher import Publisher
from memetag.stream.cases.reviser import Reviser
from memetag.stream.cases.window import bank_id
from memetag.stream.inference import cache
from memetag.stream.inference.assessor import Assessor
from memetag.stream.inference.bundles import Bundles
from memetag.stream.inference.inference import Inference
from memetag.stream.inference.shadow import Shadow
from memetag.stream.kafka import clients
from memetag.stream.kafka.clients import (
    METADATA_MS,
    NoConnection,
    new_consumer,
    new_member,
    new_producer,
)
from memetag.stream.kafka.consumer import Consumer, commit_start
from memetag.stream.kafka.hooks import KafkaConsumer
from memetag.stream.kafka.outbox import Outbox
from memetag.stream.kafka.topics import create_topics, describe_topics, partitions_of
from memetag.stream.monitor import Monitor
from memetag.stream.settings import WorkerSettings
from memetag.stream.wire.links import Links

_CLOSING_SECONDS = 30
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h

log = logging.getLogger(__name__)
Client = TypeVar("Client", bound=KafkaConsumer | AIOKafkaProducer)


class _Stop(Exception):
    """Ends the worker's tasks after an orderly stop."""


def run_worker(settings: WorkerSettings, canary: bytes) -> None:
    """Work until SIGINT or SIGTERM. It takes over the process: its signals, its log and its end.

    `canary` is a harmless meme. It tells a post that breaks the models from models that are broken.
    """
    logs.configure(settings)
    clients.run(settings, _work(settings, canary))
    log.info("Stopped")


async def _work(settings: WorkerSettings, canary: bytes) -> None:
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    async with AsyncExitStack() as resources:
        try:
            async with asyncio.TaskGroup() as tasks:
                started = tasks.create_task(_start(settings, canary, tasks, resources))
                await signalled.wait()
                log.info("Finishing the posts in hand")
                if started.done() and not await started.result().leave():
                    raise SetupError("Stopped without a last commit, so some verdicts will repeat.")
                raise _Stop
        except* _Stop:
            log.debug("All tasks have ended")
        finally:
            # The last resort against a library that will not close: say where, and exit with 1.
            faulthandler.dump_traceback_later(_CLOSING_SECONDS, exit=True)


async def _start(
    settings: WorkerSettings, canary: bytes, tasks: asyncio.TaskGroup, resources: AsyncExitStack
) -> Consumer:
    # What is quick to check comes before the models, which are slow to load.
    redis = await resources.enter_async_context(aclosing(cache.Connection(settings)))
    monitor = Monitor(settings)
    address = await monitor.serve(resources)
    await _prepare_topics(settings)
    outbox = Outbox(await _started(new_producer(settings), resources), settings)
    replica = LoggedReplica(settings, outbox)
    if settings.use_bank:
        await _prepare_bank(settings)
        if settings.revises:
            await _prepare_window(settings)
            replica.topic_id = await bank_id(settings)
        reader = new_consumer(
            settings, auto_offset_reset="earliest", metadata_max_age_ms=METADATA_MS
        )
        await monitor.check_topics(await _started(reader, resources))
        tasks.create_task(replica.run(reader))

    log.info("Metrics and probes are on http://%s. Loading the models", address)
    inference = await resources.enter_async_context(aclosing(Inference(settings, canary)))
    bundles = Bundles(settings, inference)
    await bundles.start()
    stored = cache.Cache(redis, settings.cache_ttl)
    tasks.create_task(inference.run(bundles.switch))
    tasks.create_task(bundles.run())
    tasks.create_task(stored.run())

    if settings.use_bank:
        monitor.starting = "The bank is being read"
        await replica.caught_up.wait()
        # With an assessor of its own, whose calls no drain cancels.
        feedback = FeedbackReader(replica, Assessor(stored, inference), outbox)
        rereader = await _started(new_consumer(settings, auto_offset_reset="none"), resources)
        tasks.create_task(feedback.look_at_images(rereader))
        tasks.create_task(_read_feedback(feedback, settings, resources))
    else:
        log.warning("With --no-use-bank, moderators' decisions are not applied")
        metrics.BANK_READY.set(1)

    links = await resources.enter_async_context(aclosing(Links(settings)))
    assessor = Assessor(stored, inference, Shadow(inference, tasks))
    log.info("Judging %s with %s", settings.posts_topic, inference.current.name)
    cases = Cases(stored)
    if settings.revises:
        reviser = Reviser(settings, replica, cases, outbox, lambda: inference.current.judge)
        tasks.create_task(_revise(reviser, settings, resources))
    publisher = Publisher(outbox, cases, replica, keep=settings.revises)
    app = faust_app(settings, Posts(settings, tasks, links, assessor, replica, outbox, publisher))
    resources.push_async_callback(app.close)
    tasks.create_task(app.run())
    tasks.create_task(app.reader.deliver())
    tasks.create_task(monitor.watch(app.reader))
    _tune_memory()
    return app.reader


async def _prepare_topics(settings: WorkerSettings) -> None:
    # A posts topic with a name of its own must exist: a typo must not make an idle worker.
    if settings.posts_topic != WorkerSettings.model_fields["posts_topic"].default:
        await partitions_of(settings, [settings.posts_topic])
    await _create(settings, [settings.posts_topic, *settings.outputs])
    await commit_start(settings)


async def _prepare_bank(settings: WorkerSettings) -> None:
    name = settings.bank_topic
    await _create_optional(settings, [settings.feedback_topic, name], "--no-use-bank")
    # A broker that creates topics when they are first named gives them its usual retention.
    bank = (await describe_topics(settings, [name])).get(name)
    if not bank or not bank.configs:
        log.warning("Cannot check that %s deletes no decision: grant DescribeConfigs on it", name)
    elif bank.deletes:
        raise SetupError(f"{name} would delete moderators' decisions: set cleanup.policy=compact.")


async def _prepare_window(settings: WorkerSettings) -> None:
    await _create_optional(settings, [settings.window], "--revision-hours 0")


async def _create_optional(settings: WorkerSettings, topics: list[str], opt_out: str) -> None:
    try:
        await _create(settings, topics)
    except NoConnection:
        raise
    except SetupError as error:
        fix = f"If it exists, grant access to it. {opt_out} runs without it."
        raise SetupError(f"{error} {fix}") from error


async def _create(settings: WorkerSettings, topics: list[str]) -> None:
    for topic in await create_topics(settings, topics):
        log.info("Created the topic %s", topic)


async def _read_feedback(
    reader: FeedbackReader, settings: WorkerSettings, resources: AsyncExitStack
) -> None:
    # From the earliest record, whatever --start is: a decision does not go stale.
    consumer = new_member(settings, settings.feedback_group, auto_offset_reset="earliest")
    consumer.subscribe([settings.feedback_topic])
    await reader.run(await _started(consumer, resources))  # starting waits to join the group


async def _revise(reviser: Reviser, settings: WorkerSettings, resources: AsyncExitStack) -> None:
    member = new_member(settings, settings.window_group, auto_offset_reset="earliest")
    member.subscribe([settings.window])
    await reviser.run(await _started(member, resources))


async def _started(client: Client, resources: AsyncExitStack) -> Client:
    async def close() -> None:
        # It would wait for a dead broker to take what is unsent, which no commit has counted on.
        with suppress(TimeoutError):
            async with asyncio.timeout(2):
                await client.stop()

    resources.push_async_callback(close)
    await client.start()
    return client


def _tune_memory() -> None:
    """For a process that fetches megabytes and soon frees them."""
    # Posts make many objects and few cycles, and what exists by now will never be garbage.
    gc.freeze()
    gc.set_threshold(20_000)
    if platform.libc_ver()[0] == "glibc":
        # Or each fetch's buffers go back to the kernel, and the next one faults every page in.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
