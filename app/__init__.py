"""Harmful-meme moderation: `memetag.Moderator.load().moderate([path_or_bytes, ...])`.

The Python API, `cli` and the `local` servers are here. They may import every other package.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from memetag.models.errors import MemetagError

if TYPE_CHECKING:
    from memetag.models.verdict import Verdict
    from memetag.moderator import Moderator, Post

__all__ = ["MemetagError", "Moderator", "Post", "Verdict"]

_HOMES = {"Moderator": "moderator", "Post": "moderator", "Verdict": "models.verdict"}


def __getattr__(name: str) -> object:
    # On first use, so that the CLI starts without torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'memetag' has no attribute {name!r}")
    return getattr(import_module(f"memetag.{_HOMES[name]}"), name)
