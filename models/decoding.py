"""From a post's bytes to the pictures that a viewer may see in it."""

import io
import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import filetype
import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from memetag.models.errors import BadPost
from memetag.models.post import check_size

Picture = NDArray[np.uint8]  # (height, width, 3) RGB

MAX_PIXELS = 120_000_000  # of one frame; phones take up to 108 megapixels
MAX_SIDE = 65_535
MAX_FRAMES = 2_000
MAX_ANIMATION_PIXELS = 1_000_000_000  # of all frames together

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "BMP", "TIFF")
# Text is looked for at this long side, and read from a picture up to this many times as fine.
_DETECTION_SIDE, _READING_DETAIL = 512, 2.75
# Frames are the same if no cell of a grid this fine differs by more than the tolerance.
_GRID, _SAME_FRAME = 96, 12
_FRAMES_COMPARED = 64  # the latest distinct ones
_SAME_COLOUR = 12
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"

pillow_heif.register_heif_opener(thumbnails=False)
cv2.setNumThreads(0)  # the parallelism is across posts


def pictures(data: bytes) -> Iterator[Picture]:
    """Each distinct frame, upright and without its border; a transparent one on white and on black.

    Frames are decoded as they are asked for. Raises BadPost.
    """
    check_size(len(data))
    if not data:
        raise BadPost("empty_image", "The post holds no image.")
    # A browser shows what there is of a JPEG cut short. Given an end, the decoder does too.
    if cut_short := data.startswith(_JPEG_START) and not data.endswith(_JPEG_END):
        data += _JPEG_END
    seen: deque[Picture] = deque(maxlen=_FRAMES_COMPARED)
    with _decoder_errors(data), Image.open(io.BytesIO(data), formats=FORMATS) as image:
        _check_limits(image)
        scale = _READING_DETAIL * detection_scale(*image.size)
        image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
        # The later frames of a JPEG are depth and gain maps, which no viewer shows.
        for frame in [image] if image.format == "MPO" else ImageSequence.Iterator(image):
            _check_pixels(frame)  # a TIFF's pages and a GIF's frames can outgrow the first
            for picture in _as_shown(frame):
                cells = _grid(picture)
                if cut_short and (cells == 128).mean() > 0.9:  # the decoder's grey filling
                    raise BadPost("corrupt_image", "The JPEG ends before its picture begins.")
                if all(cv2.absdiff(cells, other).max() > _SAME_FRAME for other in reversed(seen)):
                    seen.append(cells)
                    yield _without_border(picture)


def detection_scale(width: int, height: int) -> float:
    """The scale at which to look for text. A long strip is scrolled, so its short side counts."""
    short, long = sorted((width, height))
    scrolled = _DETECTION_SIDE * min(1, long / short / 4) / short
    return min(1, max(_DETECTION_SIDE / long, scrolled))


def resize(picture: Picture, width: int, height: int) -> Picture:
    shrinks = width * height < picture.shape[0] * picture.shape[1]
    method = cv2.INTER_AREA if shrinks else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(picture, (width, height), interpolation=method))


@contextmanager
def _decoder_errors(data: bytes) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise _unidentified(data) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_many_pixels() from None
    except (BadPost, MemoryError):
        raise
    except Exception as error:  # the decoders raise a dozen types on damaged files
        raise BadPost("corrupt_image", f"The image is damaged: {error}") from error


def _unidentified(data: bytes) -> BadPost:
    kind = filetype.guess_extension(data)
    if kind in {"jpg", "png", "apng", "webp", "gif", "avif", "heic", "bmp", "tif"}:
        return BadPost("corrupt_image", f"The {kind.upper()} image is damaged.")
    what = f"{kind.upper()} is not supported" if kind else "This is not an image in a known format"
    return BadPost(
        "unsupported_format", f"{what}: use JPEG, PNG, WebP, GIF, AVIF, HEIC, BMP or TIFF."
    )


def _too_many_pixels() -> BadPost:
    return BadPost(
        "too_many_pixels",
        f"The image is over the limit of {MAX_SIDE:,} pixels on a side, {MAX_PIXELS:,} in a frame "
        f"or {MAX_ANIMATION_PIXELS:,} in all.",
    )


def _check_pixels(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise _too_many_pixels()


def _check_limits(image: Image.Image) -> None:
    _check_pixels(image)
    frames = getattr(image, "n_frames", 1)
    if frames > MAX_FRAMES:
        raise BadPost("too_many_frames", f"The image is over the limit of {MAX_FRAMES:,} frames.")
    if frames * image.width * image.height > MAX_ANIMATION_PIXELS:
        raise _too_many_pixels()


def _as_shown(frame: Image.Image) -> Iterator[Picture]:
    if frame.mode.startswith("I"):  # 16 bits of grey, which Pillow would clip to 8
        exif = frame.getexif()
        frame = Image.fromarray((np.asarray(frame) >> 8).astype(np.uint8))
        frame.info["exif"] = exif.tobytes()
    mode = "RGBA" if frame.has_transparency_data else "RGB"
    if frame.mode != mode:
        frame = frame.convert(mode)
    factor = int(1 / (_READING_DETAIL * detection_scale(*frame.size)))
    if factor > 1:
        frame = frame.reduce(factor)
    frame = ImageOps.exif_transpose(frame)
    if mode == "RGB":
        yield np.asarray(frame)
        return
    for page in ("white", "black"):  # light and dark themes each hide text that the other shows
        shown = Image.new("RGB", frame.size, page)
        shown.paste(frame, mask=frame)
        yield np.asarray(shown)


def _grid(picture: Picture) -> Picture:
    # A whole factor takes OpenCV's fast path.
    factor = max(1, min(picture.shape[:2]) // _GRID)
    coarse = cv2.resize(picture, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
    return resize(np.asarray(coarse), _GRID, _GRID)


def _without_border(picture: Picture) -> Picture:
    """A wide border would shrink the text out of the detector's sight."""
    corner = picture[0, 0].astype(np.float64)
    plain = cv2.inRange(picture, corner - _SAME_COLOUR, corner + _SAME_COLOUR)
    x, y, width, height = cv2.boundingRect(cv2.bitwise_not(plain))
    margin = max(16, max(width, height) // 20)
    inside = picture[
        max(0, y - margin) : y + height + margin, max(0, x - margin) : x + width + margin
    ]
    return inside if width and 2 * inside.size < picture.size else picture
