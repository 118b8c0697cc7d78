"""The operator's side of the bank: reading it, changing it and exporting it. It needs no worker."""

import base64
import logging
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from datetime import UTC, datetime
from itertools import islice

from memetag.models.bank.entry import Entry, Removal, entry_key
from memetag.models.bank.feedback import Feedback
from memetag.models.bank.history import HISTORY, BankRecord, Event, Tombstone, in_order
from memetag.models.errors import BadPost, SetupError
from memetag.stream.bank.replica import FORGOTTEN, Decisions, event_in, key_of, subject
from memetag.stream.kafka.clients import is_absent, new_producer
from memetag.stream.kafka.outbox import TOO_LARGE, Outbox
from memetag.stream.kafka.topics import describe_topics, partitions_of, read_topic
from memetag.stream.settings import KafkaSettings
from memetag.stream.wire.records import Record

_CHANGES_AT_ONCE = 10_000

log = logging.getLogger(__name__)


async def read(settings: KafkaSettings, keys: Iterable[str] | None = None) -> Decisions:
    """The bank as it stands, or only what bears on `keys` and on their images' other captions."""
    decisions = Decisions(indexed=False)
    async with aclosing(_records(settings, keys)) as records:
        async for record in records:
            decisions.read(record)
    return decisions


async def history(settings: KafkaSettings, key: str) -> list[Event]:
    """Every decision on an image and its captions, or on one caption or listed hash."""
    decisions, events = Decisions(indexed=False), []
    async with aclosing(_records(settings, [key])) as records:
        async for record in records:
            decisions.read(record)
            if (event := event_in(record)) and event.entry.startswith(key):
                events.append(event)
    return in_order(event for event in events if not decisions.is_forgotten(event))


async def decide(settings: KafkaSettings, keys: Sequence[str], each: Iterable[Feedback]) -> None:
    """Put decisions on `keys` in the bank, and send them to the workers, who add what they see."""
    await partitions_of(settings, [settings.feedback_topic])
    decisions = await read(settings, keys)
    async with new_producer(settings) as producer:

        async def send(feedback: Feedback) -> None:
            value = feedback.model_dump_json(exclude_none=True).encode()
            await producer.send_and_wait(settings.feedback_topic, value, feedback.key.encode())

        for given in each:
            entry = given.entry(now())
            applied, records = decisions.decide(entry, given.moderator, given.reason)
            if not applied:
                raise SetupError(f"{entry.key} has a decision from the future: check the clocks.")
            await Outbox(producer, settings).bank(records)
            dated = given.model_copy(update={"sha256": given.key, "decided_at": entry.decided_at})
            try:
                await send(dated)
            except TOO_LARGE:
                await send(dated.model_copy(update={"image_base64": None}))
                log.warning(
                    "The image %s is too large for %s, so only its sha256 was sent. A block covers "
                    "its copies once a worker has seen it.",
                    *(given.key, settings.feedback_topic),
                )


async def write(settings: KafkaSettings, changes: Iterable[BankRecord]) -> None:
    """To the bank alone: for removals, and for listed hashes, which name no image to look at."""
    await partitions_of(settings, [settings.bank_topic])
    remaining = iter(changes)
    async with new_producer(settings) as producer:
        while some := list(islice(remaining, _CHANGES_AT_ONCE)):
            await Outbox(producer, settings).bank(some)


async def remove(
    settings: KafkaSettings, keys: Sequence[str], moderator: str | None, reason: str | None
) -> list[str]:
    """Gives the entries that there were. An image's sha256 stands for all its captions too.

    A key with no entry is marked all the same, against feedback on its way.
    """
    decisions = await read(settings, keys)
    entries = _entries(decisions, keys)
    moment = max([now(), *entries.values()])  # an entry's author's clock may be ahead of ours
    removals = (Removal(removed=key, decided_at=moment) for key in keys)
    decided = (decisions.decide(removal, moderator, reason) for removal in removals)
    await write(settings, (record for _, records in decided for record in records))
    return list(entries)


async def forget(settings: KafkaSettings, sha256: str, *, use_bank: bool) -> int:
    """Erase entries and history, and keep earlier feedback out of exports. Counts the entries."""
    name = settings.bank_topic
    if await is_absent(settings, name):
        return 0
    if not use_bank and not await describe_topics(settings, [name]):
        return 0  # ACLs hide whether there is one, and the operator says that there is not
    decisions = await read(settings, [sha256])
    entries, bare = _entries(decisions, [sha256]), decisions.standing(sha256)
    moment = max([now(), *entries.values(), *([bare.decided_at] if bare else [])])
    keys = dict.fromkeys([*entries, sha256, FORGOTTEN + sha256])
    await write(settings, (Removal(removed=key, decided_at=moment) for key in keys))
    # Workers erase what is written after that mark, and this is all that came before it.
    async with aclosing(_records(settings, [sha256])) as records:
        written = {key_of(record) async for record in records}
    await write(settings, (Tombstone(key) for key in written if key.startswith(HISTORY)))
    return len(entries)


async def export(settings: KafkaSettings) -> AsyncGenerator[Feedback, None]:
    """Each decision that stands on an image, with the image if the feedback topic still has it."""
    decisions = await read(settings)
    bank = decisions.bank
    # Release 0.2.0 kept an overlay_text as the bare picture's words, with no entry of its own.
    overlays: dict[str, str] = {}
    async with aclosing(_feedback(settings, decisions)) as records:
        async for feedback in records:
            entry, words = bank.get(feedback.key), feedback.overlay_text
            same = entry and words and words.split() == (entry.text or "").split()
            if words and same and not bank.get(entry_key(feedback.key, words)):
                overlays[feedback.key] = words
    async with aclosing(_feedback(settings, decisions)) as records:
        async for feedback in records:
            if not feedback.image:
                continue
            for entry in filter(None, [bank.get(feedback.key), *bank.captions(feedback.key)]):
                bank.remove(entry.key)
                yield _as_feedback(entry, overlays.get(entry.key), feedback.image)
    for entry in bank:
        if entry.sha256:
            yield _as_feedback(entry, overlays.get(entry.key), None)


def now() -> datetime:
    """To the millisecond, as Kafka has a record's time, which bounds a decision's."""
    moment = datetime.now(UTC)
    return moment.replace(microsecond=moment.microsecond // 1000 * 1000)


async def _records(
    settings: KafkaSettings, keys: Iterable[str] | None
) -> AsyncGenerator[Record, None]:
    wanted = None if keys is None else set(map(subject, keys))
    async with aclosing(read_topic(settings, settings.bank_topic)) as records:
        async for record in records:
            if wanted is None or subject(key_of(record)) in wanted:
                yield record


def _entries(decisions: Decisions, keys: Iterable[str]) -> dict[str, datetime]:
    """When each was decided, of the entries under these keys and on their images' captions."""
    bank = decisions.bank
    found = (entry for key in keys for entry in (*bank.captions(key), bank.get(key)))
    return {entry.key: entry.decided_at for entry in found if entry}


async def _feedback(
    settings: KafkaSettings, decisions: Decisions
) -> AsyncGenerator[Feedback, None]:
    """All that is sound, but for what an image had before it was forgotten."""
    async with aclosing(read_topic(settings, settings.feedback_topic)) as records:
        async for record in records:
            try:
                feedback = Feedback.parse(record.value or b"")
                entry = feedback.entry(feedback.dated(record.posted_at))
            except BadPost as problem:
                log.debug("%s is among the dead letters: %s", record.source, problem)
                continue
            if not decisions.is_forgotten(entry):
                yield feedback


def _as_feedback(entry: Entry, overlay_text: str | None, image: bytes | None) -> Feedback:
    return Feedback(
        **entry.model_dump(exclude={"version", "overlay_text", "embedding"}),
        picture_embedding=entry.embedding,
        overlay_text=entry.overlay_text or overlay_text,
        image_base64=base64.b64encode(image).decode() if image else None,
    )
