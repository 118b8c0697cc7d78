"""Files through a local Kafka and a worker, and back as verdicts."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path

from memetag.local.process import Process
from memetag.local.stack import Stack
from memetag.models.errors import BadPost
from memetag.models.policy import Policy
from memetag.models.post import Envelope, Source
from memetag.models.settings import ModelSettings
from memetag.models.verdict import Judge, Verdict
from memetag.stream.kafka import clients as kafka
from memetag.stream.tools import client

# For a file that cannot be read or is too large to post, which no worker ever sees.
_UNPOSTED = Judge(model="none", policy=Policy(review={}, block={}))

log = logging.getLogger(__name__)


def write_files(folder: Path, images: Mapping[str, bytes]) -> list[tuple[str, Path]]:
    files = []
    for name, image in images.items():
        (folder / name).write_bytes(image)
        files.append((name, folder / name))
    return files


def run(
    stack: Stack,
    settings: ModelSettings,
    files: Sequence[tuple[str, Path]],
    show: Callable[[Verdict], None],
    *,
    repeat: int = 1,
    as_json: bool = False,
) -> None:
    """Each round is posted when the one before has all of its verdicts."""
    log.info("Starting a worker. The first run downloads the encoder, which takes a while")
    worker = stack.worker(dict(settings))

    async def main() -> None:
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(_watch(worker))
            await _rounds(stack, files, show, repeat, as_json)
            watching.cancel()

    try:
        with kafka.explained(stack.settings):
            asyncio.run(main())
    finally:
        worker.stop(grace=0)  # its topics are about to be deleted, so there is nothing to save


async def _rounds(
    stack: Stack,
    files: Sequence[tuple[str, Path]],
    show: Callable[[Verdict], None],
    repeat: int,
    as_json: bool,
) -> None:
    settings, posted = stack.settings, 0
    judged: set[Source | None] = set()

    def report(name: str, problem: BadPost | None) -> None:
        nonlocal posted
        if problem:
            show(_UNPOSTED.verdict(Envelope(id=name), None, problem))
        else:
            posted += 1

    async with aclosing(client.verdicts(settings, settings.verdicts_topic, follow=True)) as found:
        for _ in range(repeat):
            await client.submit(settings, files, report, as_json=as_json)
            while len(judged) < posted:
                verdict = await anext(found)
                if verdict.source not in judged:  # delivery is at least once
                    judged.add(verdict.source)
                    show(verdict)


async def _watch(worker: Process) -> None:
    while True:
        worker.check()
        await asyncio.sleep(0.2)
