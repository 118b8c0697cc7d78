"""Every error that memetag raises on purpose.

MemetagError
├── BadPost       the post is at fault: it gets an `error` verdict and the rest go on
└── SetupError    a path, setting, server or file is wrong: the message says how to fix it
    ├── BundleError
    └── DataError

Anything else is a fault of memetag's own, and is never blamed on a post.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the CLI imports this file before it prints its help
    from pydantic import ValidationError


class MemetagError(Exception):
    """The message is one line, fit to show to a user as it is."""


class BadPost(MemetagError):
    """`code` is a short, stable name for the cause, safe to use as a metric label."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class SetupError(MemetagError):
    pass


class BundleError(SetupError):
    pass


class DataError(SetupError):
    pass


@contextmanager
def needing_torch(task: str) -> Iterator[None]:
    """For what imports torch or the packages around it, which the CPU image lacks."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise SetupError(
            f"{task} needs the module {error.name}, which is not installed: use the `train` or "
            "`cuda` image, or install memetag with all of its dependencies."
        ) from error


def first_problem(error: "ValidationError") -> str:
    """One line on what failed validation, without the value, which may be huge or secret."""
    problem = error.errors()[0]
    where, what = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
    return f"{where}: {what}" if where else what
