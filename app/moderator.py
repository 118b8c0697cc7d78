"""The Python API."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from pydantic import JsonValue, TypeAdapter, ValidationError

from memetag.models.assessment import Assessment
from memetag.models.copies import Copies
from memetag.models.errors import BadPost, SetupError, first_problem
from memetag.models.images.files import path_id, read_image
from memetag.models.pipeline import Pipeline
from memetag.models.post import Content, Envelope, check_size
from memetag.models.settings import ModelSettings
from memetag.models.verdict import Verdict

_POSTS_FOR_EACH_THREAD = 12  # in hand, so that a slow one leaves no thread idle
_BYTES_IN_HAND = 128 * 2**20
_REMEMBERED = 2_000  # images, so that copies among a call's posts are judged once
_METADATA = TypeAdapter(dict[str, JsonValue])

_Begun = tuple[int, Callable[[], Verdict]]  # a post's bytes, and a call that waits for its verdict
Image = str | os.PathLike[str] | bytes | bytearray | memoryview


@dataclass(frozen=True)
class Post:
    """An image with more than its bytes. The fields mean what they do in a JSON post."""

    image: Image = field(repr=False)
    id: str | int | None = None
    overlay_text: str | None = None
    post_id: str | int | None = None
    metadata: dict[str, JsonValue] = field(default_factory=dict)


class Moderator:
    """Judges images in this process, with no server. Load it once; threads may share it."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    @classmethod
    def load(cls, model: str | os.PathLike[str] | None = None, **settings: Any) -> Self:
        """`settings` are `memetag scan`'s, such as `device`; MEMETAG_* variables fill the rest."""
        if model is not None:
            settings["model"] = model
        try:
            chosen = ModelSettings(**settings)
        except ValidationError as error:
            raise SetupError(first_problem(error)) from None
        return cls(Pipeline.load(chosen))

    def moderate(self, images: Iterable[Image | Post]) -> list[Verdict]:
        """A verdict for each path, image's bytes or Post, in order.

        An image that cannot be judged gets an `error` verdict. `id` is the path or, for bytes,
        the position.
        """
        return list(self.stream(images))

    def stream(self, images: Iterable[Image | Post]) -> Iterator[Verdict]:
        """Like `moderate`, a few posts at a time, so that memory does not grow with the input."""
        if isinstance(images, str | bytes | bytearray | memoryview | os.PathLike | Post):
            raise TypeError("Give a list of images, even for one: moderate([image]).")
        return self._verdicts(images)

    def _verdicts(self, images: Iterable[Image | Post]) -> Iterator[Verdict]:
        copies: Copies[Future[Assessment | BadPost]] = Copies(_REMEMBERED)
        judge = self._pipeline.judge

        def begin(envelope: Envelope, content: Content | BadPost) -> _Begun:
            if isinstance(content, BadPost):
                return 0, lambda: judge.verdict(envelope, None, content)
            work, cached = copies.share(content.key, lambda: self._pipeline.submit(content))
            verdict = partial(judge.verdict, envelope, content, cached=cached)
            return len(content.image), lambda: verdict(work.result())

        in_hand: deque[_Begun] = deque()
        most = _POSTS_FOR_EACH_THREAD * self._pipeline.runtime.threads
        for position, image in enumerate(images):
            post = image if isinstance(image, Post) else Post(image)
            in_hand.append(begin(*_opened(post, position)))
            while len(in_hand) > most or sum(size for size, _ in in_hand) > _BYTES_IN_HAND:
                _, verdict = in_hand.popleft()
                yield verdict()
        yield from (verdict() for _, verdict in in_hand)


def _opened(post: Post, position: int) -> tuple[Envelope, Content | BadPost]:
    image = post.image
    if not isinstance(image, str | os.PathLike | bytes | bytearray | memoryview):
        raise TypeError(f"An image is a path or a file's bytes, not {type(image).__name__}.")
    name = path_id(image) if isinstance(image, str | os.PathLike) else str(position)
    envelope = Envelope(
        id=name if post.id is None else str(post.id),
        post_id=None if post.post_id is None else str(post.post_id),
    )
    try:
        envelope = replace(envelope, metadata=_METADATA.validate_python(post.metadata))
        data = read_image(Path(image)) if isinstance(image, str | os.PathLike) else bytes(image)
        check_size(len(data))
    except BadPost as error:
        return envelope, error
    except ValidationError:
        return envelope, BadPost("invalid_post", "metadata must be a dict that JSON can hold.")
    return envelope, Content(image=data, overlay_text=post.overlay_text)
