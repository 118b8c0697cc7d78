"""Starts the parts of a worker, and stops them in order."""

import asyncio
import faulthandler
import logging
import signal
from contextlib import AsyncExitStack, aclosing, suppress
from typing import TypeVar

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

from memetag.models.errors import SetupError
from memetag.stream import logs, memory, metrics
from memetag.stream.agents import Posts
from memetag.stream.bank.feedback import FeedbackReader
from memetag.stream.bank.feedback_images import FeedbackImages
from memetag.stream.bank.replica import Replica
from memetag.stream.inference import cache
from memetag.stream.inference.assessor import Assessor
from memetag.stream.inference.bundles import Bundles
from memetag.stream.inference.inference import Inference
from memetag.stream.inference.shadow import Shadow
from memetag.stream.kafka import clients as kafka
from memetag.stream.kafka.consumer import App, commit_start
from memetag.stream.kafka.outbox import Outbox
from memetag.stream.monitor import Monitor
from memetag.stream.settings import WorkerSettings
from memetag.stream.wire.links import Links

_CLOSING_SECONDS = 30

log = logging.getLogger(__name__)
Client = TypeVar("Client", AIOKafkaConsumer, AIOKafkaProducer)


class _Stop(Exception):
    """Ends the worker's tasks after an orderly stop."""


def run(settings: WorkerSettings, canary: bytes) -> None:
    """Work until SIGINT or SIGTERM. It takes over the process: its signals, its log and its end.

    `canary` is a harmless meme. It tells a post that breaks the models from models that are broken.
    """
    logs.configure(settings)
    with kafka.explained(settings):
        asyncio.run(_Worker(settings, canary).run())
    log.info("Stopped")


class _Worker:
    def __init__(self, settings: WorkerSettings, canary: bytes) -> None:
        self._settings = settings
        self._canary = canary
        self._app: App | None = None

    async def run(self) -> None:
        signalled = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
        async with AsyncExitStack() as resources:
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._start(tasks, resources))
                    await signalled.wait()
                    await self._stop()
                    raise _Stop
            except* _Stop:
                log.debug("All tasks have ended")
            finally:
                # The last resort against a library that will not close: say where, and exit with 1.
                faulthandler.dump_traceback_later(_CLOSING_SECONDS, exit=True)

    async def _start(self, tasks: asyncio.TaskGroup, resources: AsyncExitStack) -> None:
        # What is quick to check comes before the models, which are slow to load.
        settings = self._settings
        redis = await resources.enter_async_context(aclosing(cache.connect(settings)))
        monitor = Monitor(settings)
        await resources.enter_async_context(monitor.serving())
        await _prepare_topics(settings)
        with_bank = await _prepare_bank(settings)

        producer = await _started(kafka.new_producer(settings), resources)
        outbox = Outbox(producer, settings)
        replica = Replica(settings, outbox)
        if with_bank:
            reader = kafka.new_consumer(
                settings, auto_offset_reset="earliest", metadata_max_age_ms=kafka.METADATA_MS
            )
            await _started(reader, resources)
            await monitor.expect_bank(reader)
            tasks.create_task(replica.run(reader))

        log.info("Metrics and probes are on http://%s. Loading the models", monitor.address)
        inference = Inference(settings, self._canary)
        resources.push_async_callback(inference.close)
        bundles = Bundles(settings, inference)
        await bundles.start()
        stored = cache.Cache(redis, settings.cache_ttl)
        tasks.create_task(inference.run(bundles.switch))
        tasks.create_task(bundles.run())
        tasks.create_task(stored.run())

        if with_bank:
            monitor.starting = "The bank is being read"
            await replica.caught_up.wait()
            # With an assessor of its own, whose calls no drain cancels.
            images = FeedbackImages(replica, Assessor(stored, inference))
            rereader = kafka.new_consumer(settings, auto_offset_reset="none")
            tasks.create_task(images.run(await _started(rereader, resources)))
            feedback = FeedbackReader(replica, images, outbox)
            tasks.create_task(_read_feedback(feedback, settings, resources))
        else:
            metrics.BANK_READY.set(1)

        links = Links(settings)
        resources.push_async_callback(links.close)
        posts = Posts(
            settings,
            tasks,
            links=links,
            assessor=Assessor(stored, inference, Shadow(inference, tasks)),
            inference=inference,
            replica=replica,
            outbox=outbox,
        )
        log.info("Judging %s with %s", settings.posts_topic, inference.current.name)
        app = self._app = App(settings, posts, tasks)
        resources.push_async_callback(app.close)
        tasks.create_task(app.run())
        tasks.create_task(app.reader.deliver())
        tasks.create_task(monitor.watch(app.reader))
        memory.tune()

    async def _stop(self) -> None:
        if self._app:
            log.info("Finishing the posts in hand")
            if not await self._app.reader.leave():
                raise SetupError("Stopped without a last commit, so some verdicts will repeat.")


async def _prepare_topics(settings: WorkerSettings) -> None:
    # A posts topic with a name of its own must exist: a typo must not make an idle worker.
    ours = settings.posts_topic == WorkerSettings.model_fields["posts_topic"].default
    if not ours:
        await kafka.partitions(settings, [settings.posts_topic])
    await _create(settings, [settings.posts_topic, *settings.outputs])
    inputs = await kafka.partitions(settings, [settings.posts_topic, settings.retries])
    await commit_start(settings, inputs)


async def _prepare_bank(settings: WorkerSettings) -> bool:
    """Whether there is a bank to use. One that may exist is never passed over unasked."""
    name = settings.bank_topic
    if not settings.use_bank:
        log.warning("With --no-use-bank, moderators' decisions are not applied")
        return False
    try:
        await _create(settings, [settings.feedback_topic, name])
    except SetupError as error:
        if settings.bank_required or not await kafka.is_absent(settings, name):
            raise SetupError(
                f"{error} If it exists, grant access to it. --no-use-bank runs without it."
            ) from error
        metrics.BANK_MISSING.set(1)
        log.warning(
            "Moderators' decisions are not applied, since %s does not exist. %s Then start the "
            "worker again, or give --no-use-bank to go without.",
            *(name, error),
        )
        return False
    # A broker that creates topics when they are first named gives them its usual retention.
    bank = (await kafka.describe_topics(settings, [name])).get(name)
    if not bank or not bank.configs:
        log.warning("Cannot check that %s deletes no decision: grant DescribeConfigs on it", name)
    elif bank.deletes:
        raise SetupError(f"{name} would delete moderators' decisions: set cleanup.policy=compact.")
    return True


async def _create(settings: WorkerSettings, topics: list[str]) -> None:
    for topic in await kafka.create_topics(settings, topics):
        log.info("Created the topic %s", topic)


async def _read_feedback(
    reader: FeedbackReader, settings: WorkerSettings, resources: AsyncExitStack
) -> None:
    # From the earliest record, whatever --start is: a decision does not go stale.
    consumer = kafka.new_member(settings, settings.feedback_group, auto_offset_reset="earliest")
    consumer.subscribe([settings.feedback_topic])
    await reader.run(await _started(consumer, resources))  # starting waits to join the group


async def _started(client: Client, resources: AsyncExitStack) -> Client:
    async def close() -> None:
        # It would wait for a dead broker to take what is unsent, which no commit has counted on.
        with suppress(TimeoutError):
            async with asyncio.timeout(2):
                await client.stop()

    resources.push_async_callback(close)
    await client.start()
    return client
