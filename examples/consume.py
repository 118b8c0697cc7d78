"""Act on memetag's verdicts with a plain Kafka client: pip install confluent-kafka.

python examples/consume.py [--limit N]
"""

import argparse
import json
import sys
from contextlib import closing, suppress

from confluent_kafka import Consumer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--brokers", default="127.0.0.1:9092")
parser.add_argument("--topic", default="memetag.verdicts")
parser.add_argument("--group", default="example")
parser.add_argument("--limit", type=int, help="Stop after this many. By default, at Ctrl-C.")
given = parser.parse_args()

ACTIONS = {"allow": "publish", "skip": "publish", "block": "take down"}

consumer = Consumer(
    {
        "bootstrap.servers": given.brokers,
        "group.id": given.group,
        "auto.offset.reset": "earliest",
        "enable.auto.offset.store": False,  # so that only what was acted on is committed
    }
)
seen = set()  # a verdict may come twice; a real consumer keeps these in its database
with closing(consumer), suppress(KeyboardInterrupt):
    consumer.subscribe([given.topic])
    while len(seen) != given.limit:
        if (record := consumer.poll(1)) is None:
            continue
        if record.error():
            print(record.error().str(), file=sys.stderr)
            continue
        verdict = json.loads(record.value())
        if verdict["verdict_id"] not in seen:
            seen.add(verdict["verdict_id"])
            action = ACTIONS.get(verdict["decision"], "ask a moderator")  # review, and error
            print(f"{verdict['id']!r}: {action}", flush=True)
        consumer.store_offsets(record)
