"""`memetag doctor`."""

from collections import Counter
from typing import Annotated

import typer

from memetag.cli.options import with_settings
from memetag.cli.output import printable, stderr
from memetag.samples import draw_meme
from memetag.stream.settings import WorkerSettings
from memetag.stream.tools.doctor import examine


@with_settings
def doctor(
    *,
    load_models: Annotated[
        bool,
        typer.Option(
            "--load-models", help="Also judge a sample meme. The first time, this fetches weights."
        ),
    ] = False,
    settings: WorkerSettings,
) -> None:
    """Check what a worker with these settings needs, and say what to fix. A fault exits with 1."""
    canary = draw_meme("THE DOCTOR", "WILL SEE YOU NOW") if load_models else None
    levels: Counter[str] = Counter()
    for level, subject, text in examine(settings, canary):
        levels[level] += 1
        print(printable(f"{level:<8} {subject:<9} {text}"), flush=True)
    stderr.print(f"Faults: {levels['fault']}. Warnings: {levels['warning']}.")
    if levels["fault"]:
        raise typer.Exit(1)
