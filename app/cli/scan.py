"""`memetag scan`."""

import gc
from pathlib import Path
from typing import Annotated

import typer

from memetag.cli.options import with_settings
from memetag.cli.output import Format, VerdictWriter, progress
from memetag.models.errors import SetupError
from memetag.models.images.files import find_images
from memetag.models.settings import ModelSettings


@with_settings
def scan(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images and folders.")],
    settings: ModelSettings,
    format: Annotated[Format, typer.Option(envvar="MEMETAG_FORMAT")] = Format.table,
) -> None:
    """Judge files and folders, with no server.

    The exit status is 1 if a file could not be judged.
    """
    total = sum(1 for _ in find_images(paths))
    if not total:
        raise SetupError("There are no images in the folders given: check the path.")

    # What loading makes is there to stay, and searching it for garbage would cost a second.
    gc.disable()
    import torch

    from memetag.models.pipeline import Pipeline
    from memetag.moderator import Moderator

    torch.set_num_threads(1)  # each core has a post of its own
    moderator = Moderator(Pipeline.load(settings))
    gc.freeze()
    gc.enable()
    failed = False
    with progress("Judging", total) as advance, VerdictWriter(format) as writer:
        for verdict in moderator.stream(find_images(paths)):
            writer.write(verdict)
            failed |= verdict.error is not None
            advance()
    raise typer.Exit(int(failed))
