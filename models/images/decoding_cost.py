"""What a frame will cost to decode, worked out from its header. The factors are measured."""

import io
import re
from dataclasses import dataclass

from PIL import Image, TiffImagePlugin

from memetag.models.budget import Budget
from memetag.models.errors import BadPost
from memetag.models.images.jpeg_xl import JpegXlFile

MAX_DECODER_MEMORY = 1280 * 2**20
MAX_FRAME_SECONDS = 6.0
MAX_READS = 1_000_000  # 20 MB of GIF takes about 330,000
MAX_BYTES_READ = 2**28

_SECONDS_FOR_EACH_FRAME = 1e-3
_SECONDS_FOR_EACH_BYTE = 6e-8  # of the file: noise is slow to decompress
_SECONDS_FOR_EACH_READ = 1.5e-6
# With the conversion to RGB and the shrinking.
_SECONDS_FOR_EACH_PIXEL = {"GIF": 12e-9, "JPEG": 8e-9, "MPO": 8e-9, "WEBP": 25e-9}
_SECONDS_FOR_EACH_OTHER_PIXEL = 35e-9
_SECONDS_FOR_EACH_RLE_PIXEL = 120e-9  # Pillow decodes such a BMP in Python
_SECONDS_FOR_EACH_SCANNED_PIXEL = 1e-9
_SECONDS_FOR_EACH_LOSSLESS_SAMPLE = 80e-9  # of JPEG XL, which also codes alpha in that way
# A scan's marker, with a length that fits its number of components.
_JPEG_SCAN = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")


@dataclass(frozen=True, kw_only=True)
class Cost:
    seconds: float
    memory: int  # the decoder's own bytes, at their peak


class MeteredFile(io.BytesIO):
    """Pillow walks a file's chunks, blocks and tags in Python, and a file can hold millions."""

    def __init__(self, data: bytes, budget: Budget) -> None:
        super().__init__(data)
        budget.spend(len(data) * _SECONDS_FOR_EACH_BYTE)
        self._budget = budget
        self._reads = self._bytes = 0

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self._reads += 1
        self._bytes += len(data)  # a TIFF's tags can all point at the same megabytes
        if self._reads > MAX_READS or self._bytes > MAX_BYTES_READ:
            raise too_many_chunks()
        if not self._reads % 1000:
            self._budget.spend(1000 * _SECONDS_FOR_EACH_READ)
        return data


def too_many_chunks() -> BadPost:
    return BadPost("too_large", "The image has too many chunks or tags: save it again.")


def frame_cost(frame: Image.Image, data: bytes, frames: int, earlier_pixels: int) -> Cost:
    """Of the frame that the image is at, one of `frames`. Raises BadPost past the limits."""
    pixels = _pixels(frame)
    rate = _SECONDS_FOR_EACH_PIXEL.get(frame.format or "", _SECONDS_FOR_EACH_OTHER_PIXEL)
    if frame.format in ("JPEG", "MPO"):
        scans = len(_JPEG_SCAN.findall(data))
        rate += scans * _SECONDS_FOR_EACH_SCANNED_PIXEL
        # With several scans, every coefficient is kept. The pixels are shrunk as they are decoded.
        memory = pixels * (2 * len(frame.getbands()) * (scans > 1) + 0.5)
    elif isinstance(frame, JpegXlFile):
        lossless = max(0, frame.channels - 3 * frame.lossy)
        rate = (rate + lossless * _SECONDS_FOR_EACH_LOSSLESS_SAMPLE) * frame.coded_pixels / pixels
        memory = frame.heap_limit + 7 * pixels  # with the decoder's output and Pillow's copy
    else:
        memory = pixels * _bytes_for_each_pixel(frame, frames)
    if frame.format == "BMP" and frame.info["compression"] in (1, 2):
        rate = _SECONDS_FOR_EACH_RLE_PIXEL
    if frame.format == "HEIF":
        memory += 4 * earlier_pixels  # its plugin keeps every picture that it has decoded
    cost = Cost(seconds=_SECONDS_FOR_EACH_FRAME + pixels * rate, memory=int(memory))
    if cost.memory > MAX_DECODER_MEMORY or cost.seconds > MAX_FRAME_SECONDS:
        raise BadPost(
            "too_many_pixels",
            f"Decoding {pixels:,} pixels of this kind of {frame.format} takes too much "
            f"{'memory' if cost.memory > MAX_DECODER_MEMORY else 'time'}: make the image smaller.",
        )
    return cost


def _pixels(frame: Image.Image) -> int:
    """A TIFF's tiles are decoded whole, and may be far larger than its picture."""
    tile = [0, 0]
    if isinstance(frame, TiffImagePlugin.TiffImageFile):
        tags = TiffImagePlugin.TILEWIDTH, TiffImagePlugin.TILELENGTH
        tile = [int(frame.tag_v2.get(tag, 0)) for tag in tags]
    width, height = (
        -(-side // step) * step if step > 0 else side
        for side, step in zip(frame.size, tile, strict=True)
    )
    return width * height


def _bytes_for_each_pixel(frame: Image.Image, frames: int) -> float:
    alpha = frame.mode.endswith("A")
    # Pillow's own copy, and for deep grey the copies that bring it to 8 bits.
    stored = 4 + 9 * frame.mode.startswith(("I", "F")) - 2 * frame.mode.startswith("I;16")
    match frame.format:
        case "GIF" | "PNG" | "WEBP" if frames > 1:
            return 21  # the canvas, the one before it, and the patch that goes between them
        case "WEBP":
            return 9
        case "AVIF":
            return 15 + 4 * alpha  # Pillow does not tell the depth, so this is for 12 bits
        case "HEIF":
            planes = (1.5 if frame.info.get("chroma") == 420 else 3) + alpha
            depth = 2 if frame.info.get("bit_depth", 8) > 8 else 1
            return planes * depth + 4 + alpha + stored
        case "TIFF" if isinstance(frame, TiffImagePlugin.TiffImageFile):
            bits = max(frame.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,)))
            samples = int(frame.tag_v2.get(TiffImagePlugin.SAMPLESPERPIXEL, 1))
            return stored + max(4, samples * int(bits) / 8)  # one strip can hold the whole picture
    return stored
