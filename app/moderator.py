"""The Python API."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import JsonValue, TypeAdapter, ValidationError

from memetag.models.assessment import Assessment
from memetag.models.captions import Caption
from memetag.models.copies import Copies
from memetag.models.errors import BadPost, SetupError, first_problem
from memetag.models.images.files import path_id, read_image
from memetag.models.judge import Judged
from memetag.models.opinion.local import LocalOpinions, in_order
from memetag.models.pipeline import Pipeline
from memetag.models.post import MAX_PARTS, PARTS_LEFT_OUT, Content, Envelope, check_size
from memetag.models.processes.pipelines import Pipelines
from memetag.models.settings import ModelSettings
from memetag.models.verdict import Verdict

_PARTS_FOR_EACH_THREAD = 12  # in hand, so that a slow one leaves no thread idle
_BYTES_IN_HAND = 128 * 2**20
_REMEMBERED = 2_000  # images, so that copies among a call's posts are judged once
_METADATA = TypeAdapter(dict[str, JsonValue])

Image = str | os.PathLike[str] | bytes | bytearray | memoryview
_IMAGE = (str, os.PathLike, bytes, bytearray, memoryview)


@dataclass(frozen=True)
class Post:
    """Images and a caption, for one verdict. The fields mean what they do in a JSON post."""

    image: Image | None = field(default=None, repr=False)
    id: str | int | None = None
    overlay_text: str | None = None
    post_id: str | int | None = None
    metadata: dict[str, JsonValue] = field(default_factory=dict)
    # Each an image, or a pair of an image and its overlay_text.
    images: Sequence[Image | tuple[Image, str | None]] | None = field(default=None, repr=False)
    caption: str | None = field(default=None, repr=False)


class _Begun(NamedTuple):
    """A call that waits for a post's verdict, and what is in hand until then."""

    verdict: Callable[[], Verdict | Future[Verdict]]
    parts: int = 1
    size: int = 0


class Moderator:
    """Judges images on this machine, with no server. Load it once; threads may share it."""

    def __init__(self, pipeline: Pipeline, settings: ModelSettings | None = None) -> None:
        self._pipeline = pipeline
        self._pipelines = Pipelines(pipeline, settings or ModelSettings())
        asks = settings and settings.second_opinion_url
        self._opinions = LocalOpinions(settings) if settings and asks else None

    @classmethod
    def load(cls, model: str | os.PathLike[str] | None = None, **settings: Any) -> Self:
        """`settings` are `memetag scan`'s, such as `device`; MEMETAG_* variables fill the rest."""
        if model is not None:
            settings["model"] = model
        try:
            chosen = ModelSettings(**settings)
        except ValidationError as error:
            raise SetupError(first_problem(error)) from None
        return cls(Pipeline.load(chosen, shared=True), chosen)

    def moderate(self, images: Iterable[Image | Post]) -> list[Verdict]:
        """A verdict for each path, image's bytes or Post, in order.

        An image that cannot be judged gets an `error` verdict. `id` is the path or, for bytes,
        the position.
        """
        return list(self.stream(images))

    def stream(self, images: Iterable[Image | Post]) -> Iterator[Verdict]:
        """Like `moderate`, a few posts at a time, so that memory does not grow with the input."""
        if isinstance(images, (*_IMAGE, Post)):
            raise TypeError("Give a list of images, even for one: moderate([image]).")
        return in_order(self._verdicts(images))

    def _verdicts(self, images: Iterable[Image | Post]) -> Iterator[Verdict | Future[Verdict]]:
        copies: Copies[Future[Assessment | BadPost]] = Copies(_REMEMBERED)
        in_hand: deque[_Begun] = deque()
        parts = size = 0
        for position, image in enumerate(images):
            post = image if isinstance(image, Post) else Post(image)
            in_hand.append(last := self._begin(post, position, copies))
            parts, size = parts + last.parts, size + last.size
            most = _PARTS_FOR_EACH_THREAD * self._pipelines.threads
            while in_hand and (parts - in_hand[0].parts >= most or size > _BYTES_IN_HAND):
                first = in_hand.popleft()
                parts, size = parts - first.parts, size - first.size
                yield first.verdict()
        yield from (begun.verdict() for begun in in_hand)

    def _begin(
        self, post: Post, position: int, copies: Copies[Future[Assessment | BadPost]]
    ) -> _Begun:
        pipeline, judge = self._pipeline, self._pipeline.judge
        images = _images(post)
        envelope, problem = _envelope(post, position)
        if problem:
            return _Begun(lambda: judge.verdict(envelope, None, problem))

        def start(content: Content | Caption) -> tuple[Future[Assessment | BadPost], bool]:
            return copies.share(content.key, lambda: self._pipelines.submit(content))

        def start_part(content: Content | BadPost) -> Callable[[], Judged]:
            if isinstance(content, BadPost):
                return lambda: judge.part(None, None, content)
            (work, cached), sha256, overlay = start(content), content.sha256, content.overlay_text
            return lambda: judge.part(sha256, overlay, work.result(), cached=cached)

        contents = [_opened(image, overlay_text) for image, overlay_text in images[:MAX_PARTS]]
        begun = [start_part(content) for content in contents]
        caption = Caption.of(post.caption)
        own = start(caption) if caption else None
        unexamined = [PARTS_LEFT_OUT] if len(images) > MAX_PARTS else []
        combine = partial(judge.combine, envelope, unexamined=unexamined)
        kept = [c.image if self._opinions and isinstance(c, Content) else None for c in contents]

        def verdict() -> Verdict | Future[Verdict]:
            parts, typed = [part() for part in begun], None
            if caption and own:
                typed = pipeline.judge_caption(caption, own[0].result(), parts, cached=own[1])
            if self._opinions:
                return self._opinions.verdict(parts, typed, kept, combine)
            return combine(parts, typed)

        size = sum(len(content.image) for content in contents if isinstance(content, Content))
        return _Begun(verdict, max(1, len(contents)), size)


def _images(post: Post) -> list[tuple[Image, str | None]]:
    if isinstance(post.images, _IMAGE):
        raise TypeError("Give a list as `images`, or one image as `image`.")
    if not isinstance(post.caption, str | None):
        raise TypeError(f"A caption is text, not {type(post.caption).__name__}.")
    if post.image is None and post.images is None and post.caption is None:
        raise TypeError("A post needs an image, `images` or a caption.")
    images = [] if post.image is None else [(post.image, post.overlay_text)]
    images += [each if isinstance(each, tuple) else (each, None) for each in post.images or ()]
    for image, _ in images:
        if not isinstance(image, _IMAGE):
            raise TypeError(f"An image is a path or a file's bytes, not {type(image).__name__}.")
    return images


def _envelope(post: Post, position: int) -> tuple[Envelope, BadPost | None]:
    name = path_id(post.image) if isinstance(post.image, str | os.PathLike) else str(position)
    envelope = Envelope(
        id=name if post.id is None else str(post.id),
        post_id=None if post.post_id is None else str(post.post_id),
    )
    try:
        return replace(envelope, metadata=_METADATA.validate_python(post.metadata)), None
    except ValidationError:
        return envelope, BadPost("invalid_post", "metadata must be a dict that JSON can hold.")


def _opened(image: Image, overlay_text: str | None) -> Content | BadPost:
    try:
        data = read_image(Path(image)) if isinstance(image, str | os.PathLike) else bytes(image)
        check_size(len(data))
    except BadPost as error:
        return error
    return Content(image=data, overlay_text=overlay_text)
