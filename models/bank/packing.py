"""A picture's embedding as text, as verdicts and entries hold it. Importing this needs no numpy."""

import base64

WIDTH = 64
NAME = "b32v1:"  # entries hold it: another encoder or another projection needs another name


def packed(values: bytes) -> str:
    return NAME + base64.b64encode(values).decode()


def unpacked(embedding: str | None) -> bytes | None:
    """None unless it is from today's projection."""
    if not (embedding and embedding.startswith(NAME)):
        return None
    values = base64.b64decode(embedding.removeprefix(NAME))
    return values if len(values) == WIDTH else None


def is_current(embedding: str | None) -> bool:
    return unpacked(embedding) is not None
