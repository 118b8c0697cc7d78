"""Files through a local Kafka and a worker, and back as verdicts."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path

from memetag.local.process import Process
from memetag.local.stack import Stack
from memetag.models.errors import BadPost
from memetag.models.judge import Judge
from memetag.models.policy import Policy
from memetag.models.post import Envelope, Source
from memetag.models.settings import ModelSettings
from memetag.models.verdict import Verdict
from memetag.stream.kafka import clients
from memetag.stream.tools import client

# For a file that cannot be read or is too large to post, which no worker ever sees.
_UNPOSTED = Judge(model="none", policy=Policy(review={}, block={}))

log = logging.getLogger(__name__)


def write_files(
    folder: Path, images: Mapping[str, bytes], *, together: bool
) -> list[tuple[str, list[Path]]]:
    """Gives each post's id and files."""
    for name, image in images.items():
        (folder / name).write_bytes(image)
    if together:
        return [("samples", [folder / name for name in images])]
    return [(name, [folder / name]) for name in images]


def run_demo(
    stack: Stack,
    settings: ModelSettings,
    posts: Sequence[tuple[str, Sequence[Path]]],
    show: Callable[[Verdict], None],
    *,
    repeat: int = 1,
    caption: str | None = None,
    as_json: bool = False,
) -> None:
    """Each round is posted when the one before has all of its verdicts."""
    log.info("Starting a worker. The first run downloads the encoder, which takes a while")
    worker, kafka, posted = stack.worker(dict(settings)), stack.settings, 0
    judged: set[Source | None] = set()

    def report(name: str, problem: BadPost | None) -> None:
        nonlocal posted
        if problem:
            show(_UNPOSTED.verdict(Envelope(id=name), None, problem))
        else:
            posted += 1

    async def post_and_read() -> None:
        verdicts = client.verdicts(kafka, kafka.verdicts_topic, follow=True)
        async with asyncio.TaskGroup() as tasks, aclosing(verdicts):
            watching = tasks.create_task(_watch(worker))
            for _ in range(repeat):
                await client.submit(kafka, posts, report, caption=caption, as_json=as_json)
                while len(judged) < posted:
                    verdict = await anext(verdicts)
                    if verdict.source not in judged:  # delivery is at least once
                        judged.add(verdict.source)
                        show(verdict)
            watching.cancel()

    try:
        clients.run(kafka, post_and_read())
    finally:
        worker.stop(grace=0)  # its topics are about to be deleted, so there is nothing to save


async def _watch(worker: Process) -> None:
    while True:
        worker.check()
        await asyncio.sleep(0.2)
