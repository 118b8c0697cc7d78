"""From a post's content to its features. Serving and training both go through here."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import count

from memetag.models.decoding import Picture, pictures, without_border
from memetag.models.encoder import Encoder
from memetag.models.features import Embedding, Features, Frame
from memetag.models.last_frame import LastFrame
from memetag.models.ocr import Budget, Ocr
from memetag.models.pdq import pdq_of
from memetag.models.post import Content, check_text
from memetag.models.runtime import Runtime
from memetag.models.stopwatch import Stopwatch

MAX_ENCODED_FRAMES = 150

_Numbered = Iterator[tuple[int, Picture]]


def extract(content: Content, ocr: Ocr, encoder: Encoder, watch: Stopwatch) -> Features:
    """Read each frame, and encode those that have text. Raises BadPost."""
    check_text(content.overlay_text or "")
    budget, last, pdq = Budget(), LastFrame(), None
    embed = _Embedder(encoder, watch)
    frames: list[Frame] = []
    for index, whole in _frames(content, encoder.runtime, watch):
        if budget.searched_pixels <= 0 or len(frames) == MAX_ENCODED_FRAMES:
            budget.unexamined.add("frames")
            break
        with watch.stage("hash"):
            pdq = pdq or pdq_of(whole)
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
) -> Features:
    """Add this encoder's embedding to those of `frames` that lack it, without reading again."""
    missing = {f.index: f for f in frames if encoder.fingerprint not in f.embeddings}
    if not missing:
        return features
    embed = _Embedder(encoder, watch)
    wanted = _only(missing, _frames(content, encoder.runtime, watch))
    done = {i: embed(missing[i], without_border(picture)) for i, picture in wanted}
    return replace(features, frames=tuple(done.get(f.index, f) for f in features.frames))


class _Embedder:
    def __init__(self, encoder: Encoder, watch: Stopwatch) -> None:
        self._encoder = encoder
        self._watch = watch
        self._text = cache(encoder.text)  # an animation repeats its caption

    def __call__(self, frame: Frame, picture: Picture) -> Frame:
        with self._watch.stage("encode_image"):
            image = self._encoder.image(picture)
        with self._watch.stage("encode_text"):
            text = self._text(frame.text)
        added = {self._encoder.fingerprint: Embedding(image=image, text=text)}
        return replace(frame, embeddings={**frame.embeddings, **added})


def _frames(content: Content, runtime: Runtime, watch: Stopwatch) -> _Numbered:
    large_jpegs = None
    if runtime.batched:
        from memetag.models.large_jpegs import decoder_on

        large_jpegs = decoder_on(runtime.device)
    remaining = pictures(content.image, large_jpegs)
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
