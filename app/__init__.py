"""Harmful-meme moderation: `memetag.Moderator.load().moderate([path_or_bytes, ...])`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from memetag.models.errors import MemetagError
    from memetag.models.verdict import Verdict
    from memetag.moderator import Moderator, Post

__all__ = ["MemetagError", "Moderator", "Post", "Verdict"]

_HOMES = {
    "MemetagError": "models.errors",
    "Moderator": "moderator",
    "Post": "moderator",
    "Verdict": "models.verdict",
}


def __getattr__(name: str) -> object:
    # On first use, so that the CLI starts without torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'memetag' has no attribute {name!r}")
    return getattr(import_module(f"memetag.{_HOMES[name]}"), name)
