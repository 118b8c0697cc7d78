"""`memetag revisions`: decisions that would change too many earlier posts to do so unasked."""

from datetime import UTC, datetime
from typing import Annotated

import typer

from memetag.cli.options import with_settings
from memetag.cli.output import printable, stderr
from memetag.stream.cases import window
from memetag.stream.kafka.clients import run
from memetag.stream.settings import KafkaSettings

_ROW = "{:>9}  {:<20}  {}"

revisions = typer.Typer()


@revisions.command()
@with_settings
def held(settings: KafkaSettings) -> None:
    """Print each entry whose revisions are held, and how many posts it would change."""
    holds = run(settings, window.held(settings))
    print(_ROW.format("POSTS", "HELD SINCE", "ENTRY"))
    for entry, hold in holds.items():
        since = f"{datetime.fromtimestamp(hold.since, UTC):%Y-%m-%dT%H:%M:%SZ}"
        print(printable(_ROW.format(hold.posts, since, entry)))


@revisions.command()
@with_settings
def release(
    entry: Annotated[str, typer.Argument(help="As `held` prints it.")], *, settings: KafkaSettings
) -> None:
    """Let an entry's revisions go out. Exits with 1 if none are held."""
    entry = entry.strip().lower()
    if not (hold := run(settings, window.held(settings)).get(entry)):
        stderr.print(printable(f"No revisions are held for {entry}"))
        raise typer.Exit(1)
    run(settings, window.release(settings, entry))
    stderr.print(f"Released the revisions of {hold.posts:,} posts")
