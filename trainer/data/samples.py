"""Examples with their images read and encoded by the code that serves them, and stored."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Self, TypeVar

from memetag.models.assessment import Assessment
from memetag.models.budget import Budget
from memetag.models.bundles.bundle import Bundle
from memetag.models.copies import Copies
from memetag.models.detectors.paired import Pair, PairEncoders
from memetag.models.encoders.encoder import Encoder, TextEncoder
from memetag.models.errors import BadPost
from memetag.models.extraction import Extraction
from memetag.models.features import Features, Frame
from memetag.models.images.files import read_image
from memetag.models.images.other_formats import UNSUPPORTED_MEDIA, OtherMedia
from memetag.models.images.shrinking import small_jpeg
from memetag.models.job import Job
from memetag.models.judge import Judge
from memetag.models.ocr.reader import Ocr
from memetag.models.pipeline import Pipeline
from memetag.models.post import Content
from memetag.models.runtime.device import Runtime
from memetag.models.settings import ModelSettings
from memetag.trainer.data.database import FeatureStore
from memetag.trainer.data.examples import Example, leave_out

log = logging.getLogger(__name__)

_Found = TypeVar("_Found")
# Takes a description and a total; yields a function to call as each unit of work is done.
Progress = Callable[[str, int | None], AbstractContextManager[Callable[..., None]]]


@dataclass(frozen=True, kw_only=True)
class Sample:
    example: Example
    sha256: str
    features: Features

    @property
    def frame(self) -> Frame:
        """The one that is trained on, which has the most text."""
        return max(self.features.frames, key=lambda frame: len(frame.text))

    def pair(self, encoders: PairEncoders) -> Pair:
        return encoders.pair(self.frame)


def with_words(samples: Sequence[Sample]) -> list[Sample]:
    kept = [sample for sample in samples if sample.features.with_words]
    if len(kept) < len(samples):
        log.info("%d images have no text, so no model sees them.", len(samples) - len(kept))
    return kept


def words_as_frame(text: str, encoders: Sequence[Encoder]) -> Frame:
    """For a row that has no image."""
    vectors = {
        e.fingerprint: e([text], Budget())[0] for e in encoders if isinstance(e, TextEncoder)
    }
    return Frame(index=0, text=text, vectors=vectors)


def content_of(example: Example) -> Content:
    assert example.image
    image = example.inline() if example.inline else read_image(example.image)
    return Content(image=image, overlay_text=example.text)


def shrunk(content: Content, side: int) -> bytes:
    """The first picture as a JPEG that fits a square of this side."""
    return small_jpeg(content.image, side)


@dataclass(frozen=True, kw_only=True)
class Sampler:
    store: FeatureStore
    ocr: Ocr
    runtime: Runtime
    progress: Progress

    @classmethod
    def load(cls, runtime: Runtime, progress: Progress) -> Self:
        store, ocr = FeatureStore(runtime.cache_dir), Ocr.load(runtime)
        return cls(store=store, ocr=ocr, runtime=runtime, progress=progress)

    def pipeline(self, bundle: Bundle) -> Pipeline:
        """With the bundle's own thresholds, whatever policy the environment names."""
        return Pipeline(bundle, self.runtime, Judge.of(bundle, ModelSettings.model_construct()))

    def encode(
        self,
        description: str,
        examples: Sequence[Example],
        encoders: Sequence[Encoder],
        content: Callable[[Example], Content] = content_of,
    ) -> list[Sample]:
        """With these encoders' vectors in each frame that has words."""

        def work(post: Content, stored: Features | None) -> tuple[Features, None]:
            extraction = Extraction(post, self.runtime)
            read = stored or extraction.read(self.ocr, encoders)
            return extraction.encoded(read, [f.index for f in read.with_words], encoders), None

        return [sample for sample, _ in self._each(description, examples, content, work)]

    def assess(
        self, pipeline: Pipeline, examples: Sequence[Example]
    ) -> list[tuple[Sample, Assessment]]:
        """The store stands where Redis does for a worker."""

        def work(post: Content, stored: Features | None) -> tuple[Features, Assessment]:
            [outcome] = pipeline.assess([Job(content=post, features=stored)])
            if isinstance(outcome, BadPost):
                raise outcome
            return outcome.features, outcome.assessment

        return self._each("Judging images", [e for e in examples if e.image], content_of, work)

    def _each(
        self,
        description: str,
        examples: Sequence[Example],
        content: Callable[[Example], Content],
        work: Callable[[Content, Features | None], tuple[Features, _Found]],
    ) -> list[tuple[Sample, _Found]]:
        """Copies share their work. Images that cannot be decoded are reported and left out."""
        copies: Copies[Future[tuple[Features, _Found]]] = Copies()
        lock = threading.Lock()

        def through_store(post: Content) -> tuple[Features, _Found]:
            stored = self.store.features(post.key, self.ocr.fingerprint)
            features, found = work(post, stored)
            if features is not stored:
                self.store.keep_features(post.key, self.ocr.fingerprint, features)
            return features, found

        def one(example: Example) -> tuple[Sample, _Found] | str:
            try:
                post = content(example)
                if content is not content_of:
                    self.store.note_thumbnail(content_of(example).sha256, post.sha256)
                with lock:
                    shared, _ = copies.share(post.key, lambda: workers.submit(through_store, post))
                features, found = shared.result()
                if UNSUPPORTED_MEDIA in features.unexamined:
                    raise OtherMedia
            except BadPost as error:
                return f"{example.where}: {str(error).rstrip('.')}"
            return Sample(example=example, sha256=post.sha256, features=features), found

        results = []
        with (
            self.progress(description, len(examples)) as advance,
            ThreadPoolExecutor(self.runtime.threads) as workers,
            ThreadPoolExecutor(self.runtime.threads) as readers,
        ):
            for result in readers.map(one, examples):
                results.append(result)
                advance()
        leave_out([result for result in results if isinstance(result, str)])
        return [result for result in results if not isinstance(result, str)]
