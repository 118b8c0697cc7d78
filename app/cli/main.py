"""The `memetag` command."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

import typer

from memetag.models.errors import MemetagError

# Each command's function, or its group's Typer, in `memetag.cli`, and its line in the help.
_COMMANDS = {
    "scan": ("scan:scan", "Judge files and folders, with no server."),
    "demo": ("streaming:demo", "Put images through a local Kafka, Redis and worker."),
    "dev": ("streaming:dev", "Run a local Kafka and Redis."),
    "worker": ("streaming:worker", "Judge the posts in Kafka."),
    "submit": ("streaming:submit", "Post files."),
    "tail": ("streaming:tail", "Print verdicts."),
    "schema": ("streaming:schema", "Print a message's JSON Schema."),
    "dead-letters": ("streaming:letters", "See and replay the posts behind errors."),
    "bank": ("bank:bank", "Add, remove and list moderators' decisions."),
    "revisions": ("revisions:revisions", "See and release decisions that change many posts."),
    "forget": ("forget:forget", "Delete what is kept of an image."),
    "topics": ("topics:topics", "Make the topics."),
    "doctor": ("doctor:doctor", "Check the broker, topics, Redis, bundle and device."),
    "train": ("training:train", "Train a bundle on labelled data."),
    "eval": ("training:evaluate", "Measure a bundle on labelled data."),
    "models": ("registry:models", "List, promote and roll back the workers' bundles."),
}


def application(arguments: Sequence[str]) -> typer.Typer:
    """Only the command that `arguments` name is imported, so that the help comes at once."""
    app = typer.Typer(
        help="Harmful-meme moderation: images in, verdicts out.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    chosen = next((word for word in arguments if not word.startswith("-")), None)
    for name, (home, summary) in _COMMANDS.items():
        if name != chosen:
            app.command(name, help=summary)(lambda: None)
            continue
        module, _, attribute = home.partition(":")
        command = getattr(import_module(f"memetag.cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, help=summary, no_args_is_help=True)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a picture's words fit no narrower encoding
    # Or on a card, torch builds some kernels as it runs them, which needs a C compiler.
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("memetag").setLevel(logging.INFO)
    try:
        application(sys.argv[1:])(prog_name="memetag")
    except MemetagError as error:
        from memetag.cli.output import printable, stderr

        stderr.print(f"memetag: {printable(str(error))}")
        sys.exit(2)
