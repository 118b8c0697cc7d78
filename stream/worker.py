"""Starts the parts of a worker, and stops them in order."""

import asyncio
import faulthandler
import logging
import signal
from contextlib import AsyncExitStack, aclosing, suppress

from aiokafka import AIOKafkaProducer

from memetag.models.errors import SetupError
from memetag.stream import cache, kafka, logs, metrics
from memetag.stream.consumer import App, commit_start
from memetag.stream.inference import Inference
from memetag.stream.links import Links
from memetag.stream.monitor import Monitor
from memetag.stream.outbox import Outbox
from memetag.stream.posts import Posts
from memetag.stream.settings import WorkerSettings

_CLOSING_SECONDS = 30

log = logging.getLogger(__name__)


class _Stop(Exception):
    """Ends the worker's tasks after an orderly stop."""


def run(settings: WorkerSettings, canary: bytes) -> None:
    """Work until SIGINT or SIGTERM. It takes over the process: its signals, its log and its end.

    `canary` is a harmless meme. It tells a post that breaks the models from models that are broken.
    """
    logs.configure()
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

        log.info("Metrics and probes are on http://%s. Loading the models", monitor.address)
        inference = Inference(settings, self._canary)
        resources.callback(inference.close)
        loaded = await inference.load()
        metrics.MODEL.labels(loaded.judge.model).set(1)
        log.info("Judging %s with %s", settings.posts_topic, loaded.judge.model)

        stored = cache.Cache(
            redis,
            settings.cache_ttl,
            features=loaded.features_fingerprint,
            scores=loaded.scores_fingerprint,
        )
        links = Links(settings)
        resources.push_async_callback(links.close)
        producer = kafka.new_producer(settings)
        resources.push_async_callback(_close, producer)
        await producer.start()
        outbox = Outbox(producer, settings)
        posts = Posts(
            settings, tasks, links=links, cache=stored, inference=inference, outbox=outbox
        )

        app = self._app = App(settings, posts.admit, posts.drain)
        resources.push_async_callback(app.close)
        tasks.create_task(inference.run())
        tasks.create_task(stored.run())
        tasks.create_task(app.run())
        tasks.create_task(app.reader.deliver())
        tasks.create_task(monitor.watch(app.reader))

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
    for topic in await kafka.create_topics(settings, [settings.posts_topic, *settings.outputs]):
        log.info("Created the topic %s", topic)
    inputs = await kafka.partitions(settings, [settings.posts_topic, settings.retries])
    await commit_start(settings, inputs)


async def _close(producer: AIOKafkaProducer) -> None:
    # It would wait for a dead broker to take what is unsent, which no commit has counted on.
    with suppress(TimeoutError):
        async with asyncio.timeout(2):
            await producer.stop()
