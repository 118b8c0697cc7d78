"""The `memetag` command."""

import io
import logging
import sys

import typer

from memetag.cli import streaming
from memetag.cli.output import printable, stderr
from memetag.cli.scan import scan
from memetag.cli.training import evaluate, train
from memetag.models.errors import MemetagError

app = typer.Typer(
    help="Harmful-meme moderation: images in, verdicts out.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(scan)
streaming.register(app)
app.command()(train)
app.command("eval")(evaluate)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a picture's words fit no narrower encoding
    logging.basicConfig(format="%(message)s")
    logging.getLogger("memetag").setLevel(logging.INFO)
    try:
        app(prog_name="memetag")
    except MemetagError as error:
        stderr.print(f"memetag: {printable(str(error))}")
        sys.exit(2)
