"""Stage one: examples with their images read and encoded, by the code that serves them."""

import io
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Self

from PIL import Image

from memetag.models.detectors.paired import Pair, PairEncoders
from memetag.models.encoders.encoder import Encoder
from memetag.models.errors import BadPost
from memetag.models.features import Features
from memetag.models.images.decoding import pictures
from memetag.models.images.files import read_image
from memetag.models.post import Content
from memetag.models.runtime.device import Runtime
from memetag.trainer.data.datasets import report
from memetag.trainer.data.examples import Example
from memetag.trainer.data.store import FeatureStore

# Takes a description and a total; yields a function to call as each unit of work is done.
Progress = Callable[[str, int | None], AbstractContextManager[Callable[..., None]]]


@dataclass(frozen=True, kw_only=True)
class Sample:
    example: Example
    sha256: str
    features: Features

    def pair(self, encoders: PairEncoders) -> Pair:
        """Of the frame with the most text."""
        return encoders.pair(max(self.features.frames, key=lambda frame: len(frame.text)))


def content_of(example: Example) -> Content:
    assert example.image
    image = example.inline.read() if example.inline else read_image(example.image)
    return Content(image=image, overlay_text=example.text)


def shrunk(content: Content, side: int) -> bytes:
    """The first picture as a JPEG that fits a square of this side."""
    image = Image.fromarray(next(pictures(content.image)))
    image.thumbnail((side, side))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return buffer.getvalue()


@dataclass(frozen=True, kw_only=True)
class Sampler:
    store: FeatureStore
    threads: int
    progress: Progress

    @classmethod
    def load(cls, runtime: Runtime, progress: Progress) -> Self:
        return cls(store=FeatureStore(runtime), threads=runtime.threads, progress=progress)

    def encode(
        self,
        description: str,
        examples: Sequence[Example],
        encoders: Sequence[Encoder],
        content: Callable[[Example], Content] = content_of,
    ) -> list[Sample]:
        """Images that cannot be decoded are reported and left out."""

        def one(example: Example) -> Sample | str:
            try:
                post = content(example)
                if content is not content_of:
                    self.store.note_thumbnail(content_of(example).sha256, post.sha256)
                features = self.store.features(post, encoders)
            except BadPost as error:
                return f"{example.where}: {str(error).rstrip('.')}"
            return Sample(example=example, sha256=post.sha256, features=features)

        results = []
        with (
            self.progress(description, len(examples)) as advance,
            ThreadPoolExecutor(self.threads) as pool,
        ):
            for result in pool.map(one, examples):
                results.append(result)
                advance()
        report([result for result in results if isinstance(result, str)])
        return [result for result in results if isinstance(result, Sample)]
