"""One Apache Kafka node and one redis-server, on loopback."""

import base64
import uuid
from abc import ABC, abstractmethod
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from memetag.local import programs
from memetag.local.process import LOOPBACK, Process, claim_port, listening
from memetag.stream.settings import MAX_MESSAGE_BYTES

_START_SECONDS = 180


class Server(ABC):
    """It can be stopped and started again, on the same port and with the same folder."""

    process: Process

    @abstractmethod
    def start(self) -> None:
        """Returns once the server answers."""

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if hasattr(self, "process"):
            self.process.stop()


class Redis(Server):
    def __init__(
        self, folder: Path, cache: Path, port: int = 0, options: Sequence[str] = ()
    ) -> None:
        self.port = claim_port(port, "--redis-port")
        self.url = f"redis://{LOOPBACK}:{self.port}"
        self._log = folder / "redis.log"
        self._command: list[str | Path] = [
            programs.redis_server(cache),
            *("--bind", LOOPBACK, "--port", str(self.port), "--dir", folder, "--save", ""),
            *("--maxmemory", "512mb", "--maxmemory-policy", "allkeys-lru", *options),
        ]

    def start(self) -> None:
        self.process = Process("Redis", self._command, self._log)
        self.process.wait_until(lambda: listening(self.port), _START_SECONDS)


class Kafka(Server):
    """A KRaft broker and controller in one. `properties` replace its own; listeners add."""

    def __init__(
        self,
        folder: Path,
        cache: Path,
        port: int = 0,
        properties: Mapping[str, object] = {},
        java_options: Sequence[str] = (),
    ) -> None:
        self.port = claim_port(port, "--kafka-port")
        self.address = f"{LOOPBACK}:{self.port}"
        self._data = folder.absolute() / "kafka"
        self._config = folder.absolute() / "kafka.properties"
        self._log = folder / "kafka.log"
        self._java: list[str | Path] = [
            programs.java(cache),
            *("-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"),
            "-Djava.net.preferIPv4Stack=true",
            "-Dorg.slf4j.simpleLogger.showDateTime=true",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
            *("-cp", programs.kafka_jars(cache) / "*"),
            *java_options,
        ]
        controller = f"{LOOPBACK}:{claim_port()}"
        self._properties: dict[str, object] = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{controller}",
            "controller.listener.names": "CONTROLLER",
            "log.dirs": self._data,
            "message.max.bytes": MAX_MESSAGE_BYTES,
            "num.partitions": 6,
            "group.initial.rebalance.delay.ms": 0,
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "log.cleaner.dedupe.buffer.size": 4 * 2**20,
            "log.index.size.max.bytes": 2**20,
            **properties,
        }
        own = [f"PLAINTEXT://{self.address}", f"CONTROLLER://{controller}"]
        more = [str(properties["listeners"])] if "listeners" in properties else []
        self._properties["listeners"] = ",".join(own + more)

    def start(self) -> None:
        self._config.write_text(
            "".join(f"{name}={_escape(value)}\n" for name, value in self._properties.items())
        )
        if not (self._data / "meta.properties").exists():
            self._format()
        self._log.write_text("")
        self.process = Process("Kafka", [*self._java, "kafka.Kafka", self._config], self._log)
        # The port opens well before the broker serves it.
        self.process.wait_until(
            lambda: b"Kafka Server started" in self._log.read_bytes(), _START_SECONDS
        )

    def _format(self) -> None:
        cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        arguments = ["format", f"--cluster-id={cluster}", f"--config={self._config}"]
        tool = self.process = Process(
            "Kafka's storage tool", [*self._java, "kafka.tools.StorageTool", *arguments], self._log
        )
        tool.wait_until(lambda: tool.status == 0, _START_SECONDS)
        tool.stop()


def _escape(value: object) -> str:
    """Java reads a properties file as Latin-1, with UTF-16 escapes."""
    units = array("H", str(value).encode("utf-16"))[1:]
    return "".join(chr(u) if 32 <= u < 127 and chr(u) != "\\" else f"\\u{u:04x}" for u in units)
