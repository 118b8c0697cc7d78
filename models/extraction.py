"""From a post's content to its features. Serving and training both go through here."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import count

from PIL import Image

from memetag.models.assessment import Pdq
from memetag.models.budget import LIGHT_TEXT_SECONDS, TEXT_SECONDS, Budget
from memetag.models.encoders.encoder import Encoder, PictureEncoder, TextEncoder
from memetag.models.features import SEQUENCE, Features, Frame, Vectors, in_order_shown
from memetag.models.images.decoding import Picture, pictures, without_border
from memetag.models.images.pdq import pdq_of, stored_pdqs
from memetag.models.job import Stopwatch
from memetag.models.ocr.lines import LastFrame
from memetag.models.ocr.reader import Ocr
from memetag.models.post import Content, check_text
from memetag.models.runtime.device import Runtime

MAX_FRAMES_WITH_WORDS = 150
_SECONDS_FOR_A_FRAME = 0.2  # with less of the budget left, no further frame is begun

_Numbered = Iterator[tuple[int, Picture]]


@dataclass(frozen=True)
class Extraction:
    """The work on one post. Each step raises BadPost or, if `light`, Heavy."""

    content: Content
    runtime: Runtime
    light: bool = False
    watch: Stopwatch = field(default_factory=Stopwatch)

    def read(
        self, ocr: Ocr, for_words: Collection[Encoder], for_all: Collection[Encoder] = ()
    ) -> Features:
        """Decode and read each frame, and encode its picture while that is at hand."""
        check_text(self.content.overlay_text or "")
        budget, last, pdq = Budget(light=self.light), LastFrame(), None
        frames: list[Frame] = []
        stored: list[Pdq] = []
        shown: list[str] = []
        with_words = 0
        with self._decoded(budget, lambda first: stored.extend(stored_pdqs(first))) as decoded:
            for index, whole in decoded:
                spent = index and budget.left < _SECONDS_FOR_A_FRAME
                if spent or with_words == MAX_FRAMES_WITH_WORDS:
                    budget.unexamined.add("frames")
                    break
                with self.watch.stage("hash"):
                    pdq = pdq or pdq_of(whole, stored)
                picture = without_border(whole)
                shown.append(
                    self.content.overlay_text or ocr.read(picture, budget, last, self.watch)
                )
                text = self.content.overlay_text or _unless_one_letter(shown[-1])
                with_words += bool(text)
                wanted = {*for_words, *for_all} if text else for_all
                encoders = (e for e in wanted if isinstance(e, PictureEncoder))
                vectors = {e.fingerprint: self._encode(e, picture, budget) for e in encoders}
                frames.append(Frame(index=index, text=text, vectors=vectors))
        text = _unless_one_letter(in_order_shown(shown)) if len(shown) > 1 else ""
        if text and not self.content.overlay_text and all(text != frame.text for frame in frames):
            frames.append(Frame(index=SEQUENCE, text=text, vectors=_pictured(frames).vectors))
        return Features(frames=tuple(frames), unexamined=tuple(sorted(budget.unexamined)), pdq=pdq)

    def encoded(
        self, features: Features, wanted: Collection[int], encoders: Sequence[Encoder]
    ) -> Features:
        """With the encoders' vectors in the frames at these indices. Nothing is done twice."""
        for encoder in encoders:
            name = encoder.fingerprint
            lacking = {f.index: f for f in features.frames if name not in f.vectors}
            if not (indices := sorted(lacking.keys() & wanted)):
                continue
            budget = Budget(
                seconds=TEXT_SECONDS, light=self.light, light_seconds=LIGHT_TEXT_SECONDS
            )
            if isinstance(encoder, TextEncoder):
                with self.watch.stage("encode_text"):
                    found = encoder([lacking[index].text for index in indices], budget)
            else:
                found = self._pictures(encoder, features.frames, indices)
            done = {
                index: replace(lacking[index], vectors={**lacking[index].vectors, name: vectors})
                for index, vectors in zip(indices, found, strict=True)
            }
            features = replace(
                features,
                frames=tuple(done.get(frame.index, frame) for frame in features.frames),
                unexamined=tuple(sorted({*features.unexamined, *budget.unexamined})),
            )
        return features

    def _encode(self, encoder: PictureEncoder, picture: Picture, budget: Budget) -> Vectors:
        with self.watch.stage("encode_image"):
            return encoder(picture, budget)

    def _pictures(
        self, encoder: PictureEncoder, frames: Sequence[Frame], indices: list[int]
    ) -> list[Vectors]:
        name = encoder.fingerprint
        real = [_pictured(frames).index if index == SEQUENCE else index for index in indices]
        known = {frame.index: frame.vectors[name] for frame in frames if name in frame.vectors}
        if lacking := sorted({*real} - known.keys()):
            known.update(zip(lacking, self._encode_again(encoder, lacking), strict=True))
        return [known[index] for index in real]

    def _encode_again(self, encoder: PictureEncoder, indices: list[int]) -> Iterator[Vectors]:
        # The reading's budget has covered the decoding of these frames.
        budget = Budget(seconds=math.inf, light=self.light)
        with self._decoded(budget) as decoded:
            for index, picture in decoded:
                if index in indices:
                    yield self._encode(encoder, without_border(picture), budget)
                if index == indices[-1]:
                    return

    @contextmanager
    def _decoded(
        self, budget: Budget, on_first: Callable[[Image.Image], None] | None = None
    ) -> Iterator[_Numbered]:
        """The memory for decoding is held until the block ends."""
        large_jpegs = None
        if self.runtime.batched:
            from memetag.models.images.large_jpegs import decoder_on

            large_jpegs = decoder_on(self.runtime.device)
        with closing(pictures(self.content.image, large_jpegs, budget, on_first)) as remaining:
            yield self._timed(remaining)

    def _timed(self, remaining: Iterator[Picture]) -> _Numbered:
        for index in count():
            with self.watch.stage("decode"):
                picture = next(remaining, None)
            if picture is None:
                return
            yield index, picture


def _unless_one_letter(text: str) -> str:
    """One letter counts only among the words of other frames."""
    return text if sum(map(str.isalnum, text)) >= 2 else ""


def _pictured(frames: Sequence[Frame]) -> Frame:
    """The frame whose picture goes with an animation's words in the order shown."""
    return next((frame for frame in frames if frame.text and frame.index != SEQUENCE), frames[0])
