"""A card is used only once it has read and encoded some drawn memes as the CPU does."""

import logging
import threading
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from rapidfuzz import fuzz

from memetag.models.budget import Budget
from memetag.models.bundles.bundle import Bundle
from memetag.models.detectors import load_detector
from memetag.models.encoders.clip import Clip
from memetag.models.encoders.encoder import Encoder, PictureEncoder
from memetag.models.encoders.text_model import TextModel
from memetag.models.errors import SetupError
from memetag.models.images.decoding import Picture, resize
from memetag.models.job import Stopwatch
from memetag.models.ocr.lines import LastFrame
from memetag.models.ocr.networks import OcrNetworks
from memetag.models.ocr.reader import Ocr
from memetag.models.runtime.device import Runtime
from memetag.models.runtime.network import Array
from memetag.models.runtime.processes import share_of
from memetag.models.settings import RuntimeSettings

log = logging.getLogger(__name__)

# The CPU's networks are in 8 bits, so even a sound card differs a little.
_SAME_WORDS = 90  # percent of the letters
_SAME_VECTOR, _NEARER = 0.9, 0.005  # cosines
# The words, the size, the colour and the turn in degrees. Each takes other shapes on the card.
_SAMPLES = [
    ("me on monday\nwaiting for friday", (640, 400), "steelblue", 0),
    ("when the tests pass\non the first try\nat 20° in the shade", (480, 600), "darkred", 0),
    ("this side is up\nor so they said", (1400, 1100), "seagreen", 180),
]

_faults: dict[Runtime, str | None] = {}  # a process keeps to one device, whatever it loads later
_lock = threading.Lock()


def proven_runtime(
    settings: RuntimeSettings, bundle: Bundle | None = None, processes: int | None = 1
) -> Runtime:
    """The share of one of `processes`. Without a `bundle`, a card proves only its reading."""
    runtime = share_of(Runtime.choose(settings), processes)
    if not runtime.batched:
        return runtime
    cpu = share_of(Runtime.choose(settings.model_copy(update={"device": "cpu"})), processes)
    with _lock:
        if runtime not in _faults:
            _faults[runtime] = fault = _fault(runtime, cpu, bundle)
            if fault and settings.device == "auto":
                log.warning("Running on the CPU, since the card failed its check: %s", fault)
    if not (fault := _faults[runtime]):
        return runtime
    if settings.device == "auto":
        return cpu
    raise SetupError(
        f"The card failed its check: {fault} Check that this torch is built for the card and that "
        "its memory is free, or use --device cpu."
    )


@dataclass(frozen=True)
class _Answers:
    words: list[str]
    vectors: dict[str, Array]  # a row for each sample, by the encoder's fingerprint


def _fault(card: Runtime, cpu: Runtime, bundle: Bundle | None) -> str | None:
    expected = _answers(cpu, bundle)
    _unload()
    try:
        fault = _difference(_answers(card, bundle), expected)
    except Exception as error:  # noqa: BLE001 (such as no kernels for this card, or no memory)
        first_line = str(error).partition("\n")[0].rstrip(".")
        fault = f"{type(error).__name__}: {first_line}."
    if fault:
        _unload()
    return fault


def _difference(found: _Answers, expected: _Answers) -> str | None:
    for ours, theirs in zip(found.words, expected.words, strict=True):
        if fuzz.ratio(ours, theirs) < _SAME_WORDS:
            return f"it read {ours[:80]!r} where the CPU read {theirs!r}."
    for (name, vectors), reference in zip(
        found.vectors.items(), expected.vectors.values(), strict=True
    ):
        if name in expected.vectors or not reference.size:  # a CPU's network, or no passages
            continue
        cosines = vectors @ reference.T
        own = cosines.diagonal()
        if not own.min() >= _SAME_VECTOR:  # NaN fails too
            return f"an encoder's vector has a cosine of {own.min():.2f} with the CPU's."
        if (cosines.max(axis=1) > own + _NEARER).any():
            return "an encoder gave one sample the vector of another."
    return None


def _answers(runtime: Runtime, bundle: Bundle | None) -> _Answers:
    """The networks stay loaded, and the pipeline finds them."""
    pictures, ocr = [_drawn(*sample) for sample in _SAMPLES], Ocr.load(runtime)
    specs, files = (bundle.manifest.detectors, bundle.files) if bundle else ([], {})
    encoders = {e.fingerprint: e for s in specs for e in load_detector(s, files, runtime).encoders}
    vectors = {name: _vectors(encoder, pictures) for name, encoder in encoders.items()}
    return _Answers([ocr.read(p, Budget(), LastFrame(), Stopwatch()) for p in pictures], vectors)


def _vectors(encoder: Encoder, pictures: list[Picture]) -> Array:
    """In one batch."""
    if isinstance(encoder, PictureEncoder):
        inputs = [resize(picture, encoder.side, encoder.side) for picture in pictures]
    else:
        inputs = [piece for words, *_ in _SAMPLES for piece in encoder.tokenise(words)]
    rows = np.array(encoder.network(inputs), np.float32, ndmin=2)
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-9))


def _drawn(words: str, size: tuple[int, int], colour: str, degrees: int) -> Picture:
    image, (width, height) = Image.new("RGB", size, colour), size
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(width // 14)
    draw.circle((width / 2, 0.7 * height), height / 5, "gold", "black", 5)
    draw.multiline_text((width / 12, height / 20), words.upper(), "white", font, spacing=20)
    return np.asarray(image.rotate(degrees))


def _unload() -> None:
    for load in (OcrNetworks.load, Clip.load, TextModel.of_layers):
        load.cache_clear()
