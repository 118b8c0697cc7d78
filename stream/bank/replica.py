"""A copy of the bank topic in memory, and which of two records under one key stands.

The latest decision stands, in whatever order they were written. So a removal is a record with a
time, which is kept: with only a tombstone, old feedback that came again would bring an entry back.

The keys are SHA256 for an image, SHA256-HASH for one `overlay_text` on it, and pdq:HASH. Removing
an image also voids the decisions on its captions until then, even those that have yet to arrive.
The topic also holds each decision under a `history:` key, of which a worker keeps nothing.
"""

import asyncio
import logging
from datetime import datetime
from typing import NoReturn

from aiokafka import TopicPartition
from pydantic import ValidationError

from memetag.models.assessment import Assessment
from memetag.models.bank.bank import Bank
from memetag.models.bank.entry import PDQ_KEY, Entry, Removal, image_of, matchable, rank
from memetag.models.bank.history import HISTORY, BankRecord, Event, Tombstone
from memetag.models.errors import BadPost, DataError
from memetag.models.features import Features
from memetag.stream import metrics
from memetag.stream.kafka.clients import to_record
from memetag.stream.kafka.hooks import KafkaConsumer
from memetag.stream.kafka.outbox import Outbox
from memetag.stream.kafka.topics import partitions_of
from memetag.stream.settings import WorkerSettings
from memetag.stream.wire.records import Record

# An image's removal is also written under these, since a later decision replaces that under SHA256.
REMOVED, FORGOTTEN = "removed:", "forgotten:"
_FETCH_RECORDS = 64  # posts wait while these are taken in

log = logging.getLogger(__name__)
Change = Entry | Removal
_Seen = Assessment | Features | BadPost


class Decisions:
    def __init__(self, *, block_near_matches: bool = False, indexed: bool = True) -> None:
        self.bank = Bank(block_near_matches=block_near_matches, indexed=indexed)
        # Keys whose last record lost to another. Compaction would keep the loser.
        self.misordered: set[str] = set()
        self.to_erase: set[str] = set()  # history that was written after its image was forgotten
        self._removed: dict[str, datetime] = {}

    def standing(self, key: str) -> Change | None:
        image = image_of(key)
        names = [key] if key == image else [key, image, REMOVED + image, FORGOTTEN + image]
        times = [self._removed[name] for name in names if name in self._removed]
        changes = [self.bank.get(key), *(Removal(removed=key, decided_at=at) for at in times)]
        return max(filter(None, changes), key=rank, default=None)

    def apply(self, change: Change) -> bool:
        """False, with nothing changed, if what stands outranks it."""
        standing = self.standing(change.key)
        if standing and rank(standing) > rank(change):
            return False
        if isinstance(change, Removal):
            self.bank.remove(change.key)
            self._removed[change.key] = change.decided_at
            self._void_captions(change)
        elif change != standing:
            self._removed.pop(change.key, None)
            self.bank.put(change)
        return True

    def decide(
        self, change: Change, moderator: str | None, reason: str | None
    ) -> tuple[bool, list[BankRecord]]:
        """Apply a moderator's decision. Gives whether it stands, and the records to write."""
        changes = [change]
        if isinstance(change, Entry):
            changes = [inherit(change, self.standing(change.key))]
        elif is_image(change.key):
            captions = self.bank.captions(change.key)
            keys = [entry.key for entry in captions if entry.decided_at <= change.decided_at]
            changes = [*(Removal(removed=k, decided_at=change.decided_at) for k in keys), change]
        records: list[BankRecord] = []
        for each in changes:
            # A listed hash, or an entry of an earlier release, has no history until it is replaced.
            replaced = [Event.of(entry)] if (entry := self.bank.get(each.key)) else []
            events = [*replaced, Event.of(each, moderator, reason)]
            records += [event for event in events if not self.is_forgotten(event)]
            if applied := self.apply(each):
                records.append(each)
        if isinstance(change, Removal) and is_image(change.key):
            mark = Removal(removed=REMOVED + change.key, decided_at=change.decided_at)
            records += [mark] if self.apply(mark) else []
        return applied, records

    def is_forgotten(self, decision: Event | Change) -> bool:
        moment = self._removed.get(FORGOTTEN + subject(decision.key))
        return moment is not None and decision.decided_at <= moment

    def read(self, record: Record) -> None:
        """Take in the bank topic's next record."""
        key = key_of(record)
        if key.startswith(HISTORY):
            event = event_in(record) if FORGOTTEN + subject(key) in self._removed else None
            forgotten = event and self.is_forgotten(event)
            (self.to_erase.add if forgotten else self.to_erase.discard)(key)
            return
        if record.value is None:  # an operator's tombstone
            self.bank.remove(key)
            self._removed.pop(key, None)
            self.misordered.discard(key)
            return
        try:
            change = _parse(key, record.value)
        except DataError as error:
            log.error("Ignoring a record: %s", error, extra=record.for_log(seldom=True))
            return
        (self.misordered.discard if self.apply(change) else self.misordered.add)(key)

    def _void_captions(self, removal: Removal) -> None:
        for entry in self.bank.captions(removal.key.removeprefix(REMOVED).removeprefix(FORGOTTEN)):
            if self.apply(Removal(removed=entry.key, decided_at=removal.decided_at)):
                self.misordered.add(entry.key)


class Replica(Decisions):
    """A worker's copy: all of the topic, and then each record as it is written."""

    def __init__(self, settings: WorkerSettings, outbox: Outbox) -> None:
        super().__init__(block_near_matches=settings.block_near_matches)
        self.caught_up = asyncio.Event()
        self._settings = settings
        self._outbox = outbox
        metrics.BANK_ENTRIES.set_function(lambda: len(self.bank))

    async def run(self, consumer: KafkaConsumer) -> NoReturn:
        """`consumer` is in no group, and starts at the earliest offset."""
        topic = self._settings.bank_topic
        ends = await consumer.end_offsets(await partitions_of(self._settings, [topic]))
        consumer.subscribe([topic])  # which, unlike assigning, follows partitions that are added
        while True:
            wait_ms = 500 if self.caught_up.is_set() else 20
            fetched = await consumer.getmany(timeout_ms=wait_ms, max_records=_FETCH_RECORDS)
            for items in fetched.values():
                for item in items:
                    self.read(to_record(item))
            if await self.is_behind(consumer, ends):
                await asyncio.sleep(0)  # with records in hand, a fetch lets nothing else run
                continue
            if not self.caught_up.is_set():
                self.bank.settle()
                self.caught_up.set()
                metrics.BANK_READY.set(1)
                log.info("Caught up with the bank, which has %d entries", len(self.bank))
            await self._repair()

    async def write(self, change: Change, moderator: str | None, reason: str | None) -> bool:
        """It holds here at once, and elsewhere once it is read. False if it is outranked."""
        applied, records = self.decide(change, moderator, reason)
        await self._outbox.bank(records)
        return applied

    def incomplete(self, key: str) -> Entry | None:
        entry = self.bank.get(key)
        return entry if entry and entry.is_incomplete else None

    def completions(self, sha256: str, seen: _Seen, *, overlaid: bool = False) -> list[Entry]:
        """Those of the image's entries to which `seen` adds anything, with that added."""
        if isinstance(seen, BadPost):
            return []
        blocks = [bare] if (bare := self.incomplete(sha256)) else []
        embedding = seen.embedding if isinstance(seen, Assessment) else None
        if matchable(seen.pdq) or embedding:
            blocks += self.bank.captions(sha256, incomplete=True)
        known = (seen.pdq, None if overlaid else seen.text, embedding)
        found = {old.key: new for old in blocks if (new := old.completed(*known)) != old}
        if (caption := self.bank.caption(sha256, seen.text)) and caption.overlay_sha256:
            found[caption.key] = found.get(caption.key, caption).with_caption(seen.text)
        return list(found.values())

    async def complete(self, sha256: str, seen: _Seen, *, overlaid: bool = False) -> None:
        """With `overlaid`, the words in `seen` are a post's own, and not the bare picture's."""
        for entry in self.completions(sha256, seen, overlaid=overlaid):
            if self.apply(entry):
                await self._outbox.bank([entry])

    async def is_behind(self, consumer: KafkaConsumer, ends: dict[TopicPartition, int]) -> bool:
        """Records behind an open transaction are lag. They cannot be read, so nothing waits."""
        assigned = consumer.assignment()
        readable = lag = sum(end for partition, end in ends.items() if partition not in assigned)
        for partition in assigned:
            end = consumer.last_stable_offset(partition) or ends.get(partition, 0)
            written = consumer.highwater(partition) or end
            position = await consumer.position(partition)
            readable += max(0, end - position)
            lag += max(0, written - position)
        metrics.BANK_LAG.set(lag)
        return readable > 0

    async def _repair(self) -> None:
        """Write again what a stale record came after. Every worker does, which does no harm."""
        keys, self.misordered = self.misordered, set()
        erased, self.to_erase = self.to_erase, set()
        await self._outbox.bank([*filter(None, map(self.standing, keys)), *map(Tombstone, erased)])


def key_of(record: Record) -> str:
    return (record.key or b"").decode(errors="replace")


def is_image(key: str) -> bool:
    return key == image_of(key) and not key.startswith(PDQ_KEY)


def subject(key: str) -> str:
    """What a record is about. All the keys that bear on one image have the same subject."""
    return image_of(key.removeprefix(REMOVED).removeprefix(FORGOTTEN).removeprefix(HISTORY))


def event_in(record: Record) -> Event | None:
    """The decision that a record of the bank topic tells of, if it is sound."""
    key = key_of(record)
    if not record.value or key.startswith((REMOVED, FORGOTTEN)):
        return None
    try:
        if key.startswith(HISTORY):
            return Event.model_validate_json(record.value)
        return Event.of(_parse(key, record.value))
    except (DataError, ValidationError):
        log.warning("A damaged record is left out of the history", extra=record.for_log())
        return None


def inherit(entry: Entry, standing: Change | None) -> Entry:
    """A caption keeps its words, and a block that is repeated what was known of the picture."""
    if not isinstance(standing, Entry):
        return entry
    entry = entry.with_caption(standing.overlay_text)
    if not entry.decision == standing.decision == "block":
        return entry
    kept = entry.model_copy(update={"pdq": entry.pdq or standing.pdq})
    return kept.completed(None, standing.text, standing.embedding)


def _parse(key: str, value: bytes) -> Change:
    change: Change
    try:
        change = Entry.from_bytes(value)
    except DataError as error:
        try:
            change = Removal.model_validate_json(value)
        except ValidationError:
            raise error from None
    if change.key != key:
        raise DataError("The bank entry is under another's key.")
    return change
