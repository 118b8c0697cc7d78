"""Post image files to memetag with a plain Kafka client: pip install confluent-kafka.

python examples/produce.py FILE...
"""

import argparse
import json
import sys
from pathlib import Path

from confluent_kafka import KafkaError, Message, Producer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="+", type=Path)
parser.add_argument("--brokers", default="127.0.0.1:9092")
parser.add_argument("--topic", default="memetag.posts")
given = parser.parse_args()

producer = Producer(
    {
        "bootstrap.servers": given.brokers,
        "enable.idempotence": True,
        "allow.auto.create.topics": False,  # a mistyped topic must fail, not swallow the posts
        "topic.metadata.propagation.max.ms": 3000,  # how long a missing topic is waited for
        "message.max.bytes": 34_603_008,  # the posts topic's limit; the client's default is 1 MB
        "delivery.timeout.ms": 30_000,
    }
)
failures = []


def delivered(error: KafkaError | None, post: Message) -> None:
    if error:
        failures.append(f"{post.key()!r} was not posted: {error.str()}")


for file in given.files:
    producer.produce(
        given.topic,
        key=file.name,  # the verdict's id
        value=file.read_bytes(),
        headers={"metadata": json.dumps({"folder": str(file.parent)})},
        on_delivery=delivered,
    )
    producer.poll(0)
producer.flush()  # until now, the posts were only queued
sys.exit("\n".join(failures) or None)
