"""The commands that speak to Kafka."""

import json
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

import typer

from memetag.cli.options import with_settings
from memetag.cli.output import Format, VerdictWriter, printable, progress, stderr
from memetag.cli.posts import CaptionFlag, TogetherFlag, posts_of
from memetag.local import stack
from memetag.local.demo import run_demo, write_files
from memetag.models.bank.feedback import Feedback
from memetag.models.settings import CacheSettings, ModelSettings
from memetag.models.verdict import Verdict
from memetag.samples import draw_meme, samples
from memetag.stream.kafka.clients import run
from memetag.stream.settings import KafkaSettings, TopicSettings, WorkerSettings
from memetag.stream.tools import client, dead_letters
from memetag.stream.wire.parser import JsonPost

FormatFlag = Annotated[Format, typer.Option(help="How to print the verdicts.")]
Base64Flag = Annotated[bool, typer.Option("--base64", help="Post JSON, and not raw bytes.")]
CodeFlag = Annotated[list[str] | None, typer.Option(help="Only this cause. May be repeated.")]
IdFlag = Annotated[list[str] | None, typer.Option(help="Only this id. May be repeated.")]
SinceFlag = Annotated[datetime | None, typer.Option(help="Only those written since then, in UTC.")]

letters = typer.Typer()


@with_settings
def demo(
    paths: Annotated[
        list[Path] | None, typer.Argument(help="Images or folders. By default, harmless samples.")
    ] = None,
    *,
    repeat: Annotated[
        int, typer.Option(min=1, help="Post them this many times, to see reposts cached.")
    ] = 1,
    caption: CaptionFlag = None,
    together: TogetherFlag = False,
    base64: Base64Flag = False,
    format: FormatFlag = Format.table,
    settings: ModelSettings,
) -> None:
    """Put images through a local Kafka, Redis and worker, and print the verdicts."""
    posts = list(posts_of(paths, caption, together)) if paths or caption else None
    _interrupt_on_signals()
    errors = 0
    with stack.running(settings.cache_dir) as servers, VerdictWriter(format) as writer:
        named = posts or write_files(servers.folder, samples(), together=together)
        with progress("Judging", len(named) * repeat) as advance:

            def show(verdict: Verdict) -> None:
                nonlocal errors
                errors += verdict.failure is not None
                writer.write(verdict)
                advance()

            run_demo(servers, settings, named, show, repeat=repeat, caption=caption, as_json=base64)
    if errors:
        raise typer.Exit(1)


@with_settings
def dev(
    *,
    dir: Annotated[
        Path | None,
        typer.Option(
            envvar="MEMETAG_DIR", help="Keep Kafka's data and the logs here. By default, nowhere."
        ),
    ] = None,
    kafka_port: Annotated[
        int, typer.Option(envvar="MEMETAG_KAFKA_PORT", min=0, max=65535, help="0 is any free one.")
    ] = 9092,
    redis_port: Annotated[
        int, typer.Option(envvar="MEMETAG_REDIS_PORT", min=0, max=65535, help="0 is any free one.")
    ] = 6379,
    cache: CacheSettings,
    topics: TopicSettings,
) -> None:
    """Run Apache Kafka and Redis on loopback, with the topics made, until interrupted."""
    _interrupt_on_signals()
    with (
        suppress(KeyboardInterrupt),
        stack.running(
            cache.cache_dir, dir, topics=topics, kafka_port=kafka_port, redis_port=redis_port
        ) as servers,
    ):
        print(
            f"ready --brokers {servers.kafka.address} --redis-url {servers.redis.url}", flush=True
        )
        while True:
            servers.kafka.process.check()
            servers.redis.process.check()
            time.sleep(0.5)


@with_settings
def worker(settings: WorkerSettings) -> None:
    """Judge the posts in Kafka. Serves /metrics, /healthz and /readyz."""
    from memetag.stream.worker import run_worker  # with Faust, which is slow to import

    run_worker(settings, canary=draw_meme("WHEN THE TESTS PASS", "ON THE FIRST TRY"))


@with_settings
def submit(
    paths: Annotated[
        list[Path] | None, typer.Argument(help="Images and clips, or folders of them.")
    ] = None,
    *,
    caption: CaptionFlag = None,
    together: TogetherFlag = False,
    base64: Base64Flag = False,
    settings: KafkaSettings,
) -> None:
    """Post image files, each with its path as its id."""
    posts = list(posts_of(paths, caption, together))
    with _tally("Posting", len(posts), f"Posted {{}} to {settings.posts_topic}") as report:
        run(settings, client.submit(settings, posts, report, caption=caption, as_json=base64))


@with_settings
def tail(
    *,
    flagged: Annotated[bool, typer.Option("--flagged", help="Read the flagged topic.")] = False,
    new: Annotated[bool, typer.Option("--new", help="Leave out earlier verdicts.")] = False,
    follow: Annotated[bool, typer.Option(help="Wait for more at the topic's end.")] = True,
    limit: Annotated[int | None, typer.Option(min=1, help="Stop after this many.")] = None,
    format: FormatFlag = Format.table,
    settings: KafkaSettings,
) -> None:
    """Print verdicts, from the oldest on, until interrupted."""
    topic = settings.flagged_topic if flagged else settings.verdicts_topic

    async def show(writer: VerdictWriter) -> None:
        shown = 0
        reading = client.verdicts(settings, topic, from_start=not new, follow=follow)
        async with aclosing(reading) as verdicts:
            async for verdict in verdicts:
                writer.write(verdict)
                if (shown := shown + 1) == limit:
                    break

    with suppress(KeyboardInterrupt), VerdictWriter(format) as writer:
        run(settings, show(writer))


def schema(kind: Literal["post", "verdict", "feedback"]) -> None:
    """Print the JSON Schema of a post, a verdict or feedback."""
    model = JsonPost if kind == "post" else Verdict if kind == "verdict" else Feedback
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print(json.dumps(dialect | model.model_json_schema(mode="serialization"), indent=2))


@letters.command("list")
@with_settings
def list_dead_letters(
    *,
    code: CodeFlag = None,
    id: IdFlag = None,
    since: SinceFlag = None,
    jsonl: Annotated[bool, typer.Option("--jsonl", help="Print a JSON object for each.")] = False,
    settings: KafkaSettings,
) -> None:
    """Print each dead letter's time, cause, place in the posts topic and id."""

    async def show() -> None:
        async with aclosing(dead_letters.read(settings, _selection(code, id, since))) as found:
            async for letter, history in found:
                at = letter.posted_at
                row = {
                    "time": at.isoformat(timespec="seconds") if at else None,
                    "code": history.code,
                    "source": str(history.source),
                    "id": history.id,
                    "message": history.message,
                }
                if jsonl:
                    print(json.dumps(row | {"pointer": bool(history.pointer)}))
                else:
                    print(printable("  ".join(cell or "-" for cell in row.values())))

    run(settings, show())


@letters.command("replay")
@with_settings
def replay_dead_letters(
    *, code: CodeFlag = None, id: IdFlag = None, since: SinceFlag = None, settings: KafkaSettings
) -> None:
    """Have the workers judge dead-lettered posts again. The letters stay where they are."""
    with _tally("Replaying", None, f"Replayed {{}} through {settings.retries}") as report:
        run(settings, dead_letters.replay(settings, _selection(code, id, since), report))


@contextmanager
def _tally(doing: str, total: int | None, summary: str) -> Iterator[Callable[[str, object], None]]:
    """Yields `report(id, problem or None)`. It ends with the summary, and exits with 1 on any."""
    sent = failed = 0
    with progress(doing, total) as advance:

        def report(id: str, problem: object) -> None:
            nonlocal sent, failed
            sent, failed = sent + (not problem), failed + bool(problem)
            if problem:
                stderr.print(printable(f"{id}: {problem}"))
            advance()

        yield report
    stderr.print(summary.format(f"{sent} of {sent + failed}"))
    if failed:
        raise typer.Exit(1)


def _selection(code: CodeFlag, id: IdFlag, since: SinceFlag) -> dead_letters.Selection:
    since = since and since.replace(tzinfo=UTC)
    return dead_letters.Selection(codes=code or (), ids=id or (), since=since)


def _interrupt_on_signals() -> None:
    """So that the servers are stopped in order, and their folder removed."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
