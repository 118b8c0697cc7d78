"""Kafka and Redis together, with the topics made, and a worker to go with them."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import SecretStr

from memetag.local.process import Process
from memetag.local.servers import Kafka, Redis
from memetag.models.errors import SetupError
from memetag.models.settings import ENV_PREFIX
from memetag.stream.kafka import clients
from memetag.stream.kafka.topics import create_topics
from memetag.stream.settings import KafkaSettings, TopicSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Stack:
    folder: Path
    kafka: Kafka
    redis: Redis
    settings: KafkaSettings

    def worker(
        self,
        settings: Mapping[str, object] = {},
        *,
        name: str = "worker",
        environment: Mapping[str, str] = {},
    ) -> Process:
        """Start a worker. It inherits no MEMETAG_* variable, which may name a real cluster."""
        given = {
            **{field: getattr(self.settings, field) for field in TopicSettings.model_fields},
            "brokers": self.kafka.address,
            "redis_url": self.redis.url,
            "metrics_port": 0,
            **settings,
        }
        variables = {
            **{k: v for k, v in os.environ.items() if not k.upper().startswith(ENV_PREFIX)},
            **{ENV_PREFIX + k.upper(): _text(v) for k, v in given.items() if v is not None},
            **environment,
        }
        command = [sys.executable, "-P", "-m", "memetag", "worker"]
        return Process("The worker", command, self.folder / f"{name}.log", variables)


@contextmanager
def running(
    cache: Path,
    folder: Path | None = None,
    *,
    topics: TopicSettings | None = None,
    kafka_port: int = 0,
    redis_port: int = 0,
    kafka_properties: Mapping[str, object] = {},
) -> Iterator[Stack]:
    """Without a `folder`, the data is deleted at the end. A port of 0 is any free one."""
    with ExitStack() as held:
        if folder:
            held.enter_context(_claimed(folder))
        else:
            folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="memetag-")))
        redis = held.enter_context(Redis(folder, cache, redis_port))
        broker = Kafka(folder, cache, kafka_port, kafka_properties)
        log.info("Starting Kafka on %s, with Redis on %s", broker.address, redis.url)
        held.enter_context(broker)
        # Not read from the environment, whose credentials are not this broker's.
        settings = KafkaSettings.model_construct(brokers=broker.address, **dict(topics or {}))
        clients.run(settings, create_topics(settings, settings.topics))
        yield Stack(folder=folder, kafka=broker, redis=redis, settings=settings)


def _text(setting: object) -> str:
    return setting.get_secret_value() if isinstance(setting, SecretStr) else str(setting)


def _claimed(folder: Path) -> AbstractContextManager[object]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(folder / "lock", blocking=False).acquire()
    except Timeout:
        raise SetupError(
            f"{folder} is in use by another `memetag dev`: choose another --dir."
        ) from None
    except OSError as error:
        raise SetupError(
            f"Cannot use {folder} ({error.strerror}): choose another --dir."
        ) from error
