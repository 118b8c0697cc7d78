"""A worker's copy of the bank: all of the bank topic, and then each record as it is written."""

import asyncio
import logging
from typing import NoReturn

from aiokafka import AIOKafkaConsumer, TopicPartition

from memetag.models.assessment import Assessment
from memetag.models.bank.entry import MIN_QUALITY, Entry
from memetag.models.features import Features
from memetag.stream import metrics
from memetag.stream.bank.decisions import Change, Decisions
from memetag.stream.kafka import clients as kafka
from memetag.stream.kafka.outbox import Outbox
from memetag.stream.settings import WorkerSettings

_FETCH_RECORDS = 256  # posts wait while these are taken in

log = logging.getLogger(__name__)


class Replica:
    def __init__(self, settings: WorkerSettings, outbox: Outbox) -> None:
        self.decisions = Decisions(block_near_matches=settings.block_near_matches)
        self.bank = self.decisions.bank
        self.caught_up = asyncio.Event()
        self._settings = settings
        self._outbox = outbox
        metrics.BANK_ENTRIES.set_function(lambda: len(self.bank))

    async def run(self, consumer: AIOKafkaConsumer) -> NoReturn:
        """`consumer` is in no group, and starts at the earliest offset."""
        topic = self._settings.bank_topic
        ends = await consumer.end_offsets(await kafka.partitions(self._settings, [topic]))
        consumer.subscribe([topic])  # which, unlike assigning, follows partitions that are added
        while True:
            wait_ms = 500 if self.caught_up.is_set() else 20
            fetched = await consumer.getmany(timeout_ms=wait_ms, max_records=_FETCH_RECORDS)
            for items in fetched.values():
                for item in items:
                    self.decisions.read(kafka.to_record(item))
            if await self._lag(consumer, ends):
                await asyncio.sleep(0)  # with records in hand, a fetch lets nothing else run
                continue
            if not self.caught_up.is_set():
                self.bank.settle()
                self.caught_up.set()
                metrics.BANK_READY.set(1)
                log.info("Caught up with the bank, which has %d entries", len(self.bank))
            await self._repair()

    async def write(self, change: Change) -> bool:
        """It holds here at once, and elsewhere once it is read. False if it is outranked."""
        if applied := self.decisions.apply(change):
            await self._outbox.bank([change])
        return applied

    def incomplete(self, key: str) -> Entry | None:
        """The block under `key`, if it lacks the hash or the words by which a copy is known."""
        entry = self.bank.get(key)
        if entry and entry.decision == "block" and (entry.pdq is None or entry.words is None):
            return entry
        return None

    def completed(
        self, sha256: str, seen: Assessment | Features, *, overlaid: bool = False
    ) -> list[Entry]:
        """Those of the image's blocks to which `seen` adds anything, with that added."""
        blocks = [bare] if (bare := self.incomplete(sha256)) else []
        if seen.pdq and seen.pdq.quality >= MIN_QUALITY:
            blocks += self.bank.captions(sha256, unhashed=True)
        text = None if overlaid else seen.text
        return [new for old in blocks if (new := old.completed(seen.pdq, text)) != old]

    async def complete(
        self, sha256: str, seen: Assessment | Features, *, overlaid: bool = False
    ) -> None:
        """With `overlaid`, the words in `seen` are a post's own, and only its hash is taken."""
        for entry in self.completed(sha256, seen, overlaid=overlaid):
            await self.write(entry)

    async def _lag(self, consumer: AIOKafkaConsumer, ends: dict[TopicPartition, int]) -> int:
        assigned, lag = consumer.assignment(), 0
        for partition in assigned | ends.keys():
            end = ends.get(partition, 0)
            if partition in assigned:
                end = consumer.last_stable_offset(partition) or end
                end -= await consumer.position(partition)
            lag += max(0, end)
        metrics.BANK_LAG.set(lag)
        return lag

    async def _repair(self) -> None:
        """Write again what a stale record came after. Every worker does, which does no harm."""
        keys, self.decisions.misordered = self.decisions.misordered, set()
        await self._outbox.bank([c for key in keys if (c := self.decisions.standing(key))])
