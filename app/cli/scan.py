"""`memetag scan`."""

import gc
import os
from pathlib import Path
from typing import Annotated

import typer

from memetag.cli.options import with_settings
from memetag.cli.output import Format, VerdictWriter, progress
from memetag.cli.posts import CaptionFlag, TogetherFlag, posts_of
from memetag.models.settings import ModelSettings


@with_settings
def scan(
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="PATH...", help="Images, clips and folders.")
    ] = None,
    *,
    caption: CaptionFlag = None,
    together: TogetherFlag = False,
    settings: ModelSettings,
    format: Annotated[Format, typer.Option(envvar="MEMETAG_FORMAT")] = Format.table,
) -> None:
    """Judge files and folders, with no server.

    The exit status is 1 if a file could not be judged.
    """
    os.environ["OMP_NUM_THREADS"] = "1"  # each core has a post of its own
    total = sum(1 for _ in posts_of(paths, caption, together))

    # What loading makes is there to stay, and searching it for garbage would cost a second.
    gc.disable()
    from memetag.models.pipeline import Pipeline
    from memetag.moderator import Moderator, Post

    moderator = Moderator(Pipeline.load(settings, shared=True), settings)
    gc.freeze()
    gc.enable()
    named = posts_of(paths, caption, together)
    posts = (Post(id=name, images=files, caption=caption) for name, files in named)
    failed = False
    with progress("Judging", total) as advance, VerdictWriter(format) as writer:
        for verdict in moderator.stream(posts):
            writer.write(verdict)
            failed |= verdict.failure is not None
            advance()
    raise typer.Exit(int(failed))
