"""What the path settings find in a topic's latest records, for `doctor`.

It quotes no caption and no link, since its output is often pasted into a ticket.
"""

import math
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Literal

from pydantic import JsonValue

from memetag.models.errors import BadPost
from memetag.models.post import PARTS_LEFT_OUT
from memetag.stream.kafka.clients import new_consumer, to_record
from memetag.stream.kafka.topics import partitions_of
from memetag.stream.settings import FieldSettings, WorkerSettings
from memetag.stream.wire.links import AllowList
from memetag.stream.wire.parser import Link, Parser
from memetag.stream.wire.records import Record

_RECORDS, _SECONDS = 100, 5
_ENOUGH = 20  # records, in none of which a path that fits would find nothing
_IMAGES = ("image_base64", "image_url")

# A fault stops a worker or loses something. A warning may be a choice.
Level = Literal["ok", "warning", "fault"]
Remark = tuple[Level, str]


async def check_paths(settings: WorkerSettings) -> list[Remark]:
    trial = Trial(settings)
    async with aclosing(_latest(settings)) as records:
        async for record in records:
            await trial.add(record)
    return list(trial.remarks())


class Trial:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._parser, self._listed = Parser(settings), AllowList(settings.url_hosts)
        self._records = self._parts = self._captions = self._left_out = 0
        self._found: Counter[str] = Counter()  # records, by field
        self._values: Counter[str] = Counter()
        self._links: Counter[str] = Counter()  # the paths at which the records have links
        self._failed: Counter[str] = Counter()  # records, by an error's code
        self._messages: dict[str, str] = {}

    async def add(self, record: Record) -> None:
        post = await self._parser.parse(record)
        pieces = [post.problem, *map(self._checked, post.parts), post.caption]
        problems = {each.code: each.message for each in pieces if isinstance(each, BadPost)}
        self._failed.update(problems.keys())
        self._messages = problems | self._messages
        self._records += 1
        self._parts += sum(not isinstance(part, BadPost) for part in post.parts)
        self._captions += bool(post.caption)
        self._left_out += PARTS_LEFT_OUT in post.unexamined
        try:
            document = await self._parser.document(record)
        except BadPost:
            return  # it is among the problems
        self._links.update(set(_places_of_links(document)))
        for name, path in self._parser.paths.items():
            values = sum(value is not None for value in path.find(document).values.values())
            self._found[name] += bool(values)
            self._values[name] += values

    def remarks(self) -> Iterator[Remark]:
        if not (records := self._records):
            yield "ok", f"{self._settings.posts_topic} has no records to try them on"
            return
        unless_few: Level = "fault" if records >= _ENOUGH else "warning"
        hint = "".join(f" There are links at {path}." for path, _ in self._links.most_common(3))
        if self._parts:
            found = f"{self._parts} images and {self._captions} captions"
            yield "ok", f"the latest {records} records have {found}"
        else:
            fix = f"Check --image-url-path and --image-base64-path.{hint}"
            yield unless_few, f"none of the latest {records} records has an image. {fix}"
        for name, path in self._parser.paths.items():
            flag = f"--{name.replace('_', '-')}-path {path}"
            if self._found[name]:
                yield "ok", f"{flag} finds {self._values[name]}, in {self._found[name]} records"
            elif str(path) != FieldSettings.model_fields[f"{name}_path"].default:
                judged = name in (*_IMAGES, "caption")
                yield unless_few if judged else "warning", f"{flag} finds nothing. Correct it."
        if self._left_out:
            fix = "Write * in place of a position in a list."
            yield "warning", f"{self._left_out} records have images that go unexamined. {fix}"
        for code, count in self._failed.most_common():
            level = unless_few if count > records / 2 or code == "url_not_allowed" else "warning"
            yield level, f"{count} records would give {code}, as in: {self._messages[code]}"

    def _checked(self, part: object) -> object:
        try:
            return self._listed.check(part.url) if isinstance(part, Link) else part
        except BadPost as problem:
            return problem


def _places_of_links(node: JsonValue, path: str = "") -> Iterator[str]:
    if isinstance(node, dict):
        for key, value in node.items():
            yield from _places_of_links(value, f"{path}.{key[:40]}")
    elif isinstance(node, list):
        for value in node:
            yield from _places_of_links(value, f"{path}.*")
    elif isinstance(node, str) and node.startswith(("http://", "https://")):
        yield path[1:]


async def _latest(settings: WorkerSettings) -> AsyncGenerator[Record, None]:
    """Some from each partition, or as many as come in a few seconds."""
    partitions = await partitions_of(settings, [settings.posts_topic])
    async with new_consumer(settings, auto_offset_reset="earliest") as consumer:
        starts = await consumer.beginning_offsets(partitions)
        ends = await consumer.end_offsets(partitions)
        ends = {partition: end for partition, end in ends.items() if end > starts[partition]}
        consumer.assign(partitions)
        for partition, end in ends.items():
            consumer.seek(partition, max(starts[partition], end - math.ceil(_RECORDS / len(ends))))
        deadline = time.monotonic() + _SECONDS
        while unread := [p for p, end in ends.items() if await consumer.position(p) < end]:
            for partition, items in (await consumer.getmany(*unread, timeout_ms=500)).items():
                for item in items:
                    if item.offset < ends[partition]:
                        yield to_record(item)
            if time.monotonic() > deadline:
                return
