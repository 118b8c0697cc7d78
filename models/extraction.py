"""From a post's content to its features. Serving and training both go through here."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count

from PIL import Image

from memetag.models.assessment import Pdq
from memetag.models.budget import Budget
from memetag.models.encoders.clip import Encoder
from memetag.models.encoders.tokens import OncePerWindow
from memetag.models.features import Embedding, Features, Frame, Vectors
from memetag.models.images.decoding import Picture, pictures, without_border
from memetag.models.images.pdq import pdq_of, stored_pdqs
from memetag.models.job import Stopwatch
from memetag.models.ocr.last_frame import LastFrame
from memetag.models.ocr.reader import Ocr
from memetag.models.post import Content, check_text
from memetag.models.runtime.device import Runtime

MAX_ENCODED_FRAMES = 150
_SECONDS_FOR_A_FRAME = 0.2  # with less of the budget left, no further frame is begun
# What ViT-B/32 and the default heads cost. A larger encoder does as much work, in more time.
_SECONDS_FOR_EACH_IMAGE = 0.021
_SECONDS_FOR_EACH_TOKEN = 2.2e-4
_SECONDS_FOR_EACH_LETTER = 3e-6  # to tokenise it for the encoder and for the text model
_SECONDS_FOR_EACH_WINDOW = 1.2e-4  # in MemeTAG, which sees it beside each frame

_Numbered = Iterator[tuple[int, Picture]]


def extract(
    content: Content, ocr: Ocr, encoder: Encoder, watch: Stopwatch, *, light: bool = False
) -> Features:
    """Read each frame, and encode those that have text. Raises BadPost, or if `light`, Heavy."""
    check_text(content.overlay_text or "")
    budget, last, pdq = Budget(light=light), LastFrame(), None
    embed = _Embedder(encoder, budget, watch)
    frames: list[Frame] = []
    stored: list[Pdq] = []
    with _frames(
        content, encoder.runtime, budget, watch, lambda first: stored.extend(stored_pdqs(first))
    ) as decoded:
        for index, whole in decoded:
            if (index and budget.left < _SECONDS_FOR_A_FRAME) or len(frames) == MAX_ENCODED_FRAMES:
                budget.unexamined.add("frames")
                break
            with watch.stage("hash"):
                pdq = pdq or pdq_of(whole, stored)
            picture = without_border(whole)
            if text := content.overlay_text or ocr.read(picture, budget, last, watch):
                frames.append(embed(Frame(index=index, text=text, embeddings={}), picture))
    return Features(frames=tuple(frames), unexamined=tuple(sorted(budget.unexamined)), pdq=pdq)


def with_embeddings(
    features: Features,
    frames: Sequence[Frame],
    content: Content,
    encoder: Encoder,
    watch: Stopwatch,
    light: bool = False,
) -> Features:
    """Add this encoder's embedding to those of `frames` that lack it, without reading again."""
    missing = {f.index: f for f in frames if encoder.fingerprint not in f.embeddings}
    if not missing:
        return features
    budget = Budget(light=light)
    embed = _Embedder(encoder, budget, watch)
    # The first reading's budget has covered the decoding of these frames.
    again = Budget(seconds=math.inf, light=light)
    with _frames(content, encoder.runtime, again, watch) as decoded:
        done = {i: embed(missing[i], without_border(x)) for i, x in _only(missing, decoded)}
    return replace(
        features,
        frames=tuple(done.get(f.index, f) for f in features.frames),
        unexamined=tuple(sorted({*features.unexamined, *budget.unexamined})),
    )


class _Embedder:
    def __init__(self, encoder: Encoder, budget: Budget, watch: Stopwatch) -> None:
        windows = OncePerWindow(encoder._text, budget, _SECONDS_FOR_EACH_TOKEN)
        self._encoder = replace(encoder, _text=windows)
        self._budget = budget
        self._watch = watch
        self._texts: dict[str, Vectors] = {}  # an animation repeats its caption

    def __call__(self, frame: Frame, picture: Picture) -> Frame:
        self._budget.spend(_SECONDS_FOR_EACH_IMAGE)
        with self._watch.stage("encode_image"):
            image = self._encoder.image(picture)
        with self._watch.stage("encode_text"):
            if (text := self._texts.get(frame.text)) is None:
                self._budget.spend(len(frame.text) * _SECONDS_FOR_EACH_LETTER)
                text = self._texts[frame.text] = self._encoder.text(frame.text)
        self._budget.spend(len(text) * _SECONDS_FOR_EACH_WINDOW)
        added = {self._encoder.fingerprint: Embedding(image=image, text=text)}
        return replace(frame, embeddings={**frame.embeddings, **added})


@contextmanager
def _frames(
    content: Content,
    runtime: Runtime,
    budget: Budget,
    watch: Stopwatch,
    on_first: Callable[[Image.Image], None] | None = None,
) -> Iterator[_Numbered]:
    """The memory for decoding is held until the block ends."""
    large_jpegs = None
    if runtime.batched:
        from memetag.models.images.large_jpegs import decoder_on

        large_jpegs = decoder_on(runtime.device)
    with closing(pictures(content.image, large_jpegs, budget, on_first)) as remaining:
        yield _timed(remaining, watch)


def _timed(remaining: Iterator[Picture], watch: Stopwatch) -> _Numbered:
    for index in count():
        with watch.stage("decode"):
            picture = next(remaining, None)
        if picture is None:
            return
        yield index, picture


def _only(indices: Collection[int], frames: _Numbered) -> _Numbered:
    for index, picture in frames:
        if index in indices:
            yield index, picture
        if index == max(indices):
            return
