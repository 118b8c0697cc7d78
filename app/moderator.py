"""The Python API."""

import os
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pydantic import JsonValue, TypeAdapter, ValidationError

from memetag.models.assessment import Assessment
from memetag.models.errors import BadPost, SetupError, first_problem
from memetag.models.images.files import path_id, read_image
from memetag.models.job import Job
from memetag.models.pipeline import Pipeline
from memetag.models.post import Content, Envelope, check_size
from memetag.models.settings import ModelSettings
from memetag.models.verdict import Verdict

_POSTS_FOR_EACH_THREAD = 4  # in a batch
_BATCH_BYTES = 64 * 2**20
_REMEMBERED = 2_000  # images, so that copies among a call's posts are judged once
_METADATA = TypeAdapter(dict[str, JsonValue])

Image = str | os.PathLike[str] | bytes | bytearray | memoryview


@dataclass(frozen=True)
class Post:
    """An image with more than its bytes. The fields mean what they do in a JSON post."""

    image: Image = field(repr=False)
    id: str | int | None = None
    overlay_text: str | None = None
    post_id: str | int | None = None
    metadata: dict[str, JsonValue] = field(default_factory=dict)


_Batch = list[tuple[Envelope, Content | BadPost]]
_Results = Future[dict[str, Assessment | BadPost]]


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
        """Like `moderate`, a few batches at a time, so that memory does not grow with the input."""
        if isinstance(images, str | bytes | bytearray | memoryview | os.PathLike | Post):
            raise TypeError("Give a list of images, even for one: moderate([image]).")
        return self._verdicts(images)

    def _verdicts(self, images: Iterable[Image | Post]) -> Iterator[Verdict]:
        known: OrderedDict[str, _Results] = OrderedDict()
        running: deque[Iterator[Verdict]] = deque()
        with ThreadPoolExecutor(2) as pool:
            for batch in self._batches(images):
                contents = {c.key: c for _, c in batch if isinstance(c, Content)}
                new = {key: content for key, content in contents.items() if key not in known}
                known |= dict.fromkeys(new, pool.submit(self._assess, new))
                running.append(self._judged(batch, {key: known[key] for key in contents}, set(new)))
                while len(known) > _REMEMBERED:
                    known.popitem(last=False)
                if len(running) > 2:
                    yield from running.popleft()
            for verdicts in running:
                yield from verdicts

    def _batches(self, images: Iterable[Image | Post]) -> Iterator[_Batch]:
        batch: _Batch = []
        size = 0
        for position, image in enumerate(images):
            envelope, content = _opened(image if isinstance(image, Post) else Post(image), position)
            batch.append((envelope, content))
            size += len(content.image) if isinstance(content, Content) else 0
            full = len(batch) == _POSTS_FOR_EACH_THREAD * self._pipeline.runtime.threads
            if full or size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _assess(self, contents: dict[str, Content]) -> dict[str, Assessment | BadPost]:
        outcomes = self._pipeline.assess([Job(content=content) for content in contents.values()])
        return {
            # A fresh error, since the traceback of the one raised holds on to the image.
            key: BadPost(o.code, o.message) if isinstance(o, BadPost) else o.assessment
            for key, o in zip(contents, outcomes, strict=True)
        }

    def _judged(
        self, batch: _Batch, results: dict[str, _Results], new: set[str]
    ) -> Iterator[Verdict]:
        judge = self._pipeline.judge
        for envelope, content in batch:
            if isinstance(content, BadPost):
                yield judge.verdict(envelope, None, content)
                continue
            result = results[content.key].result()[content.key]
            yield judge.verdict(envelope, content.sha256, result, cached=content.key not in new)
            new.discard(content.key)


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
