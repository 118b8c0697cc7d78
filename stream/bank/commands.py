"""The operator's side of the bank: reading it, changing it and exporting it. It needs no worker."""

import base64
import logging
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from datetime import UTC, datetime
from itertools import islice

from memetag.models.bank.entry import PDQ_KEY, Entry, Removal, entry_key, image_of, rank
from memetag.models.bank.feedback import Feedback
from memetag.models.errors import BadPost, SetupError
from memetag.stream.bank.replica import FORGOTTEN, REMOVED, Change, Decisions, inherit, subject
from memetag.stream.kafka.clients import is_absent, new_producer
from memetag.stream.kafka.outbox import TOO_LARGE, Outbox
from memetag.stream.kafka.topics import describe_topics, partitions_of, read_topic
from memetag.stream.settings import KafkaSettings

_CHANGES_AT_ONCE = 10_000

log = logging.getLogger(__name__)


async def read(settings: KafkaSettings, keys: Iterable[str] | None = None) -> Decisions:
    """The bank as it stands, or only what bears on `keys` and on their images' other captions."""
    decisions, wanted = Decisions(), None if keys is None else set(map(subject, keys))
    async with aclosing(read_topic(settings, settings.bank_topic)) as records:
        async for record in records:
            if wanted is None or subject((record.key or b"").decode(errors="replace")) in wanted:
                decisions.read(record)
    return decisions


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
            entry = inherit(entry, decisions.standing(entry.key))
            if not decisions.apply(entry):
                raise SetupError(f"{entry.key} has a decision from the future: check the clocks.")
            await Outbox(producer, settings).bank([entry])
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


async def write(settings: KafkaSettings, changes: Iterable[Change]) -> None:
    """To the bank alone: for removals, and for listed hashes, which name no image to look at."""
    await partitions_of(settings, [settings.bank_topic])
    remaining = iter(changes)
    async with new_producer(settings) as producer:
        while some := list(islice(remaining, _CHANGES_AT_ONCE)):
            await Outbox(producer, settings).bank(some)


async def remove(settings: KafkaSettings, keys: Sequence[str], mark: str = REMOVED) -> list[str]:
    """Gives the entries that there were. An image's sha256 stands for all its captions too.

    A key with no entry is marked all the same, against feedback on its way.
    """
    decisions, moment = await read(settings, keys), now()

    def removal(key: str) -> Removal:
        standing = decisions.standing(key)  # whose author's clock may be ahead of ours
        return Removal(
            removed=key, decided_at=max(moment, standing.decided_at if standing else moment)
        )

    images = [key for key in keys if key == image_of(key) and not key.startswith(PDQ_KEY)]
    captions = [entry.key for image in images for entry in decisions.bank.captions(image)]
    entries = dict.fromkeys([*captions, *keys])
    await write(settings, map(removal, [*entries, *(mark + image for image in images)]))
    return [key for key in entries if decisions.bank.get(key)]


async def forget(settings: KafkaSettings, sha256: str, *, use_bank: bool) -> int:
    """Remove the entries, and keep what was sent until now out of exports. Counts the entries."""
    name = settings.bank_topic
    if await is_absent(settings, name):
        return 0
    if not use_bank and not await describe_topics(settings, [name]):
        return 0  # ACLs hide whether there is one, and the operator says that there is not
    return len(await remove(settings, [sha256], FORGOTTEN))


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
            forgotten = decisions.standing(FORGOTTEN + feedback.key)
            if not forgotten or rank(entry) > rank(forgotten):
                yield feedback


def _as_feedback(entry: Entry, overlay_text: str | None, image: bytes | None) -> Feedback:
    return Feedback(
        **entry.model_dump(exclude={"version", "overlay_text"}),
        overlay_text=entry.overlay_text or overlay_text,
        image_base64=base64.b64encode(image).decode() if image else None,
    )
