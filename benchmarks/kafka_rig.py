"""Drives workers from outside, with another Kafka client. Shared by the benchmarks and tests."""

import base64
import io
import json
import time
import urllib.error
import urllib.request
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any, Self, TypeVar

import psutil
from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaException,
    Message,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, NewTopic
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from memetag.local.process import LOOPBACK, Process, claim_port
from memetag.local.stack import Stack
from memetag.stream.settings import MAX_MESSAGE_BYTES

PATIENCE = 240
_SUFFIXES = {"counter": ["_total"], "histogram": ["_bucket", "_count", "_sum"]}
T = TypeVar("T")


def until(condition: Callable[[], T], seconds: float = PATIENCE) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Still not so after {seconds} s")
        time.sleep(0.05)
    return result


def _when_served(ask: Callable[[], T]) -> T:
    """A broker that has just started neither leads nor coordinates anything yet."""
    for _ in range(PATIENCE):
        with suppress(KafkaException):
            return ask()
        time.sleep(0.5)
    return ask()


def ended(processes: list[psutil.Process]) -> bool:
    """Zombies count as ended: in a container, nothing may be there to reap an orphan."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def plain_picture(shade: int = 0, side: int = 32) -> bytes:
    """A tiny PNG with no text, different for each shade."""
    file = io.BytesIO()
    Image.new("RGB", (side, side), tuple(shade.to_bytes(3))).save(file, "PNG")
    return file.getvalue()


def json_post(image: bytes | None = None, **fields: Any) -> bytes:
    if image is not None:
        fields["image_base64"] = base64.b64encode(image).decode()
    return json.dumps(fields).encode()


class Worker:
    def __init__(self, process: Process, port: int) -> None:
        self.process = process
        self.port = port

    @property
    def log(self) -> str:
        return self.process.log.read_text()

    def get(self, path: str) -> tuple[int, str]:
        """A status of 0 means that nothing answered."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://{LOOPBACK}:{self.port}{path}", timeout=30) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return 0, ""

    def ready(self) -> Self:
        self.process.wait_until(lambda: self.get("/readyz")[0] == 200, 900)
        return self

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have these labels. Waits for a worker that is starting.

        Raises if the worker has ended, or has no such metric or label.
        """

        def scrape() -> str:
            self.process.check()
            status, text = self.get("/metrics")
            return text if status == 200 else ""

        for family in text_string_to_metric_families(until(scrape)):
            # One with labels has no samples until it has counted something.
            if name in (family.name + suffix for suffix in _SUFFIXES.get(family.type, [""])):
                samples = [sample for sample in family.samples if sample.name == name]
                if samples and not labels.keys() <= samples[0].labels.keys():
                    raise LookupError(f"{name} has only the labels {list(samples[0].labels)}")
                return sum(s.value for s in samples if labels.items() <= s.labels.items())
        raise LookupError(f"The worker has no metric {name}")

    def family(self) -> list[psutil.Process]:
        """The worker and its children, without the shell that ties it to us."""
        parent = psutil.Process(self.process.pid)
        return [
            parent,
            *(c for c in parent.children(recursive=True) if c.cmdline()[:1] != ["/bin/sh"]),
        ]


class Rig:
    """Topics and a consumer group of its own on a running stack, and the workers that use them."""

    def __init__(
        self,
        stack: Stack,
        *,
        partitions: int = 3,
        environment: Mapping[str, str] = {},
        configs: Mapping[str, Mapping[str, str]] = {},
    ) -> None:
        self.stack = stack
        self.group = f"rig-{uuid.uuid4().hex[:8]}"
        self.environment = dict(environment)
        self.partitions = partitions
        roles = ("posts", "verdicts", "flagged", "dead_letters", "retries", "feedback", "bank")
        self.topics = {role: f"{self.group}.{role}" for role in (*roles, "window")}
        self.settings = {
            "brokers": stack.kafka.address,
            "group": self.group,
            **{f"{role}_topic": topic for role, topic in self.topics.items()},
        }
        self.workers: list[Worker] = []
        self._client = {"bootstrap.servers": stack.kafka.address, "log_level": 0}
        self.admin = AdminClient(self._client)
        large = {"max.message.bytes": str(MAX_MESSAGE_BYTES)}
        configs = {"bank": {"cleanup.policy": "compact"}, **configs}
        new = [
            NewTopic(
                name, partitions if role == "posts" else 1, config={**configs.get(role, large)}
            )
            for role, name in self.topics.items()
        ]
        self._create(new)
        self._undelivered: list[object] = []
        self.producer = self.new_producer()
        self._reader = Consumer(
            {
                **self._client,
                "group.id": self.group,  # to read its offsets: it never joins or commits
                "enable.auto.commit": False,
                "fetch.wait.max.ms": 50,
                "auto.offset.reset": "earliest",
            }
        )
        outputs = [self.topics[role] for role in roles if role != "posts"]
        self._reader.assign([TopicPartition(name, 0, OFFSET_BEGINNING) for name in outputs])
        self._read: defaultdict[str, list[Message]] = defaultdict(list)
        self._verdicts: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:
            worker.process.stop(grace=0)
        self._reader.close()

    def flags(self) -> list[str]:
        """What points a command at these topics."""
        return [f"--{name.replace('_', '-')}={value}" for name, value in self.settings.items()]

    def new_producer(self, **options: Any) -> Producer:
        return Producer(
            {
                **self._client,
                "message.max.bytes": 2 * MAX_MESSAGE_BYTES,
                "enable.idempotence": True,
                "allow.auto.create.topics": False,
                **options,
            }
        )

    def worker(self, **settings: Any) -> Worker:
        port = claim_port()
        process = self.stack.worker(
            {**self.settings, "metrics_port": port, "session_timeout": 6, **settings},
            name=f"{self.group}-{len(self.workers)}",
            environment=self.environment,
        )
        self.workers.append(Worker(process, port))
        return self.workers[-1]

    def post(self, key: str | bytes | None, value: bytes | None, **options: Any) -> None:
        self.producer.produce(self.topics["posts"], value, key, on_delivery=self._sent, **options)
        self.producer.poll(0)

    def _sent(self, error: object, _: Message) -> None:
        if error:
            self._undelivered.append(error)

    def feedback(self, **fields: Any) -> None:
        self.producer.produce(self.topics["feedback"], json_post(**fields))
        self.flush()

    def flush(self) -> None:
        assert self.producer.flush(PATIENCE) == 0
        assert not self._undelivered, f"The broker did not take some posts: {self._undelivered}"

    def records(self, role: str) -> list[Message]:
        """All that has been read from a topic so far."""
        while messages := self._reader.consume(1000, 0.01):
            for message in messages:
                if not message.error():
                    self._read[message.topic()].append(message)
                    if message.topic() == self.topics["verdicts"]:
                        verdict = json.loads(message.value())
                        self._verdicts[verdict["id"]].append(verdict)
            if len(messages) < 1000:
                break
        return self._read[self.topics[role]]

    def arrivals(self, count: int) -> dict[str, float]:
        """When each of the next `count` verdicts reaches us, by id. They are not kept."""
        arrived: dict[str, float] = {}
        while len(arrived) < count:
            self.workers[-1].process.check()
            message = self._reader.poll(1)
            if message and not message.error() and message.topic() == self.topics["verdicts"]:
                arrived.setdefault(message.key().decode(), time.monotonic())
        return arrived

    def all_records(self, role: str) -> list[Message]:
        """All that the topic holds now."""
        partition = TopicPartition(self.topics[role], 0)
        _, end = _when_served(lambda: self._reader.get_watermark_offsets(partition, 30))
        until(lambda: len(self.records(role)) >= end)
        return self.records(role)

    def verdicts(self) -> Mapping[str, list[dict[str, Any]]]:
        """Every verdict so far, by id."""
        self.records("verdicts")
        return self._verdicts

    def wait(self, *ids: str, seconds: float = PATIENCE) -> list[dict[str, Any]]:
        """The latest verdict for each id. Fails at once if every worker has ended."""

        def judged() -> bool:
            if all(worker.process.status is not None for worker in self.workers):
                self.workers[-1].process.check()
            return self.verdicts().keys() >= set(ids)

        self.flush()
        until(judged, seconds)
        return [self._verdicts[id][-1] for id in ids]

    def judge(self, value: bytes | None, **options: Any) -> dict[str, Any]:
        key = uuid.uuid4().hex
        self.post(key, value, **options)
        return self.wait(key)[0]

    def delete_before(self, partition: int, offset: int) -> None:
        """As retention does."""
        oldest = TopicPartition(self.topics["posts"], partition, offset)
        self.admin.delete_records([oldest])[oldest].result()

    def exists(self, role: str) -> bool:
        return self.topics[role] in self.admin.list_topics(timeout=30).topics

    def delete_topic(self, role: str) -> None:
        self.admin.delete_topics([self.topics[role]])[self.topics[role]].result()
        until(lambda: not self.exists(role))

    def create_topic(self, role: str, partitions: int = 1) -> None:
        """After `delete_topic`. Our producer is replaced, since it remembers the old one."""
        self._create([NewTopic(self.topics[role], partitions)])
        self.producer = self.new_producer()

    def _create(self, new: list[NewTopic]) -> None:
        """The broker hears of a topic a moment after the controller has made it."""
        created = self.admin.create_topics(new)
        for future in created.values():
            future.result()
        until(lambda: created.keys() <= self.admin.list_topics(timeout=30).topics.keys())

    def committed(self) -> dict[int, int]:
        asked = [TopicPartition(self.topics["posts"], n) for n in range(self.partitions)]
        found = _when_served(lambda: self._reader.committed(asked, 30))
        return {p.partition: max(p.offset, 0) for p in found}


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "WebServer"

    def do_GET(self) -> None:
        self.server.paths.append(self.path)
        try:
            self.server.answer(self)
        except ConnectionError:
            self.close_connection = True

    def reply(self, status: int, body: bytes = b"", **headers: str) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def hang(self) -> None:
        """Say nothing until the client gives up."""
        self.rfile.read()
        self.close_connection = True

    def log_message(self, *_: Any) -> None:
        pass


class WebServer(ThreadingHTTPServer):
    """On loopback, from when it is entered."""

    request_queue_size = 512
    block_on_close = False

    def __init__(self, answer: Callable[[Request], None], port: int = 0) -> None:
        super().__init__((LOOPBACK, port), Request)
        self.answer = answer
        self.paths: list[str] = []
        self.host = f"{LOOPBACK}:{self.server_port}"

    def __enter__(self) -> Self:
        Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: Any) -> None:
        """A client that hangs up is expected here."""
