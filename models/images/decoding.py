"""From a post's bytes to the pictures that a viewer may see in it."""

import math
import struct
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress

import cv2
import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError
from PIL.GifImagePlugin import GifImageFile

from memetag.models.budget import Budget, Heavy
from memetag.models.errors import BadPost
from memetag.models.images import jpeg_xl, png
from memetag.models.images.clips import clip_frames, is_clip
from memetag.models.images.colours import FrameColours, Recolouring, as_the_eye_sees, recolourings
from memetag.models.images.decoding_cost import MeteredFile, frame_cost
from memetag.models.images.other_formats import UNSUPPORTED_MEDIA, OtherMedia, unidentified
from memetag.models.post import check_size

Picture = NDArray[np.uint8]  # (height, width, 3) RGB
# Takes a JPEG and a whole factor to shrink it by, and gives None if it cannot decode it.
JpegDecoder = Callable[[bytes, int], Picture | None]

MAX_PIXELS = 120_000_000  # of one frame; phones take up to 108 megapixels
MAX_SIDE = 65_535
MAX_FRAMES = 2_000
MAX_ANIMATION_PIXELS = 1_000_000_000  # of all frames together
MAX_JPEG_SCANS = 500  # encoders write about ten, and each costs a pass over the whole picture

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "BMP", "TIFF")  # that Pillow opens
# Text is looked for at half size, within these bounds on the long side, and is read from a
# picture that is at least this many times as fine, where there is one.
_DETECTION_SIDES, _READING_DETAIL = (512, 960), 1.5
# Frames are the same if no cell, of this side at the detector's scale, differs by more than this.
_CELL, _SAME_FRAME = 5, 12
_FRAMES_COMPARED = 64  # the latest distinct ones
_SAME_COLOUR = 12
_GLANCE = 16  # the step between the pixels of a first look for a border
_PIXELS_WITH_BORDER = 16_000_000  # the most that are kept for the sake of what is inside it
_PIXELS_KEPT = 36_000_000  # the most that are kept of a long strip
_BYTES_FOR_EACH_KEPT_PIXEL = 14  # in the copies that are made after decoding
_SECONDS_FOR_EACH_KEPT_PIXEL = 8e-9  # to compare a picture with earlier ones and find its border
_SECONDS_FOR_EACH_RECOLOURED_PIXEL = 60e-9
_BAND_PIXELS = 1_000_000
_USUAL_FRAME_SECONDS = 0.05  # to search and encode it
_JPEG_START, _JPEG_SCAN, _JPEG_END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_EXIF = b"Exif\0\0"
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow warns from 89 megapixels, which is within the limit here.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
pillow_heif.register_heif_opener(thumbnails=False)
# glibc gives blocks of over 32 MB back as soon as they are freed.
Image.core.set_block_size(2**26)  # type: ignore[attr-defined]
cv2.setNumThreads(0)  # the parallelism is across posts


def pictures(
    data: bytes,
    large_jpegs: JpegDecoder | None = None,
    budget: Budget | None = None,
    on_first: Callable[[Image.Image], None] | None = None,  # is given the first frame as stored
) -> Generator[Picture, None, None]:
    """Each distinct frame, upright; a transparent one on white and on black.

    Of a clip, only the frames where its picture changes, and then its cover art. Other media are
    one blank picture, so that an `overlay_text` is still judged.
    A frame with an unusual gamma or colour profile comes first as stored, and then in its colours.
    Frames are decoded as they are asked for, while `budget` lasts. A heavy one first waits for
    memory, which is held until the generator ends or is closed. Raises BadPost.
    """
    budget = budget or Budget()
    check_size(len(data))
    if not data:
        raise BadPost("empty_image", "The post holds no image.")
    distinct = _Distinct(budget, on_first)
    try:
        if is_clip(data):
            yield from _of_clip(data, distinct, budget)
        else:
            yield from _of_image(data, large_jpegs, distinct, budget)
    except OtherMedia:
        budget.unexamined.add(UNSUPPORTED_MEDIA)
        yield np.zeros((32, 32, 3), np.uint8)
    finally:
        budget.release()


class _Distinct:
    """The pictures of one post, less those that it has just shown."""

    def __init__(self, budget: Budget, on_first: Callable[[Image.Image], None] | None) -> None:
        self.count = 0
        self._ungridded: list[Picture] = []  # the first, since most posts have no other
        self._seen: deque[Picture] = deque(maxlen=_FRAMES_COMPARED)  # as grids
        self._budget, self._on_first, self._colours = budget, on_first, FrameColours(budget)

    def of(self, frame: Image.Image, *, cut_jpeg: bool = False) -> Iterator[Picture]:
        if self._on_first and not self.count:
            self._on_first(frame)
        for picture in _as_shown(frame, self._colours, self._budget):
            self._budget.spend(picture.size / 3 * _SECONDS_FOR_EACH_KEPT_PIXEL)
            if cut_jpeg and (_grid(picture) == 128).mean() > 0.9:  # the decoder's grey filling
                raise BadPost("corrupt_image", "The JPEG ends before its picture begins.")
            if self._is_new(picture):
                self.count += 1
                yield picture

    def _is_new(self, picture: Picture) -> bool:
        if not self.count:
            self._ungridded.append(picture)
            return True
        if self._ungridded:
            self._seen.append(_grid(self._ungridded.pop()))
        cells = _grid(picture)
        if is_new := not any(_same(cells, other) for other in reversed(self._seen)):
            self._seen.append(cells)
        return is_new


def _of_image(
    data: bytes, large: JpegDecoder | None, distinct: _Distinct, budget: Budget
) -> Iterator[Picture]:
    # A browser shows what there is of a JPEG cut short. Given an end, the decoder does too.
    cut_short = data.startswith(_JPEG_START) and _JPEG_END not in data[data.rfind(_JPEG_SCAN) :]
    if cut_short:
        data += _JPEG_END
    with _decoder_errors(data):
        for frame in _frames(data, None if cut_short else large, budget):
            yield from distinct.of(frame, cut_jpeg=cut_short)


def _of_clip(data: bytes, distinct: _Distinct, budget: Budget) -> Iterator[Picture]:
    covers: list[bytes] = []
    with closing(clip_frames(data, budget, covers)) as frames:
        for frame in frames:
            yield from distinct.of(frame)
    for cover in covers:
        try:
            if budget.afford(_USUAL_FRAME_SECONDS, "frames"):
                yield from _of_image(cover, None, distinct, budget)
        except Heavy:
            raise
        except BadPost:  # which must not hide the clip's own frames
            budget.unexamined.add(UNSUPPORTED_MEDIA)
    if not distinct.count and UNSUPPORTED_MEDIA in budget.unexamined:
        raise OtherMedia
    if not distinct.count:
        raise BadPost("corrupt_image", "The clip is damaged: none of its frames can be decoded.")


def detection_scale(width: int, height: int) -> float:
    """The scale at which to look for text. A long strip is scrolled, so its short side counts."""
    short, long = sorted((width, height))
    in_view = max(short, min(long, 4 * short * short / long))
    least, most = _DETECTION_SIDES
    return min(1, min(max(in_view / 2, least), most) / in_view)


def resize(picture: Picture, width: int, height: int) -> Picture:
    shrinks = width * height < picture.shape[0] * picture.shape[1]
    method = cv2.INTER_AREA if shrinks else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(picture, (width, height), interpolation=method))


def _frames(data: bytes, large: JpegDecoder | None, budget: Budget) -> Iterator[Image.Image]:
    """Each frame is paid for before it is decoded."""
    with _opened(data, budget) as (image, file):
        count, decoded = _check_limits(image, data, file), 0
        # The later frames of a JPEG are depth and gain maps, which no viewer shows.
        jpeg = data.startswith(_JPEG_START)
        for frame in [image] if jpeg else ImageSequence.Iterator(image):
            pixels = frame.width * frame.height
            _check_pixels(frame, decoded + pixels)  # later frames can outgrow the first
            cost = frame_cost(frame, data, count, decoded)
            # Shrinking a JPEG as it is decoded would mix the pixels that its profile tells apart.
            drafted = jpeg and (pixels > _PIXELS_WITH_BORDER or not _hides_detail(frame))
            kept = _kept_pixels(*frame.size, drafted=drafted)
            budget.hold(cost.memory + 3 * len(data) + kept * _BYTES_FOR_EACH_KEPT_PIXEL)
            if not decoded:
                budget.expect(count * (cost.seconds + _USUAL_FRAME_SECONDS))
                budget.spend(cost.seconds)
            elif not budget.afford(cost.seconds, "frames"):
                return
            decoded += pixels
            if drafted:
                yield _jpeg(frame, data, large)
            elif frame.format == "WEBP" and count == 1 and pixels > _PIXELS_WITH_BORDER:
                yield _large_webp(frame, data)
            else:
                yield frame


@contextmanager
def _opened(data: bytes, budget: Budget) -> Iterator[tuple[Image.Image, MeteredFile]]:
    """Only headers are read."""
    plain = png.plain(data, budget) if data.startswith(png.START) else None
    file = MeteredFile(plain.data if plain else data, budget)
    if data.startswith(jpeg_xl.STARTS):
        with closing(jpeg_xl.JpegXlFile(file, MAX_FRAMES)) as frames:
            yield frames, file
        return
    with Image.open(file, formats=FORMATS) as image:
        if plain:
            plain.restore(image)
        yield image, file


def _hides_detail(jpeg: Image.Image) -> bool:
    return jpeg.mode != "CMYK" and bool(recolourings(jpeg))


def _kept_pixels(width: int, height: int, *, drafted: bool) -> int:
    """The most that are left of a frame once it is shrunk."""
    factor = _reduction(width, height)
    if drafted:  # libjpeg shrinks by 1, 2, 4 or 8
        return width * height // min(8, 1 << (factor.bit_length() - 1)) ** 2
    return min(width * height, max(_PIXELS_WITH_BORDER, width * height // factor**2))


def _large_webp(image: Image.Image, data: bytes) -> Image.Image:
    """Pillow's decoder holds four copies of the pixels, and OpenCV's two."""
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise BadPost("corrupt_image", "The WEBP image is damaged.")
    order = cv2.COLOR_BGRA2RGBA if pixels.shape[2] == 4 else cv2.COLOR_BGR2RGB
    pixels = cv2.cvtColor(pixels, order)
    frame = Image.fromarray(pixels)
    frame.info = image.info
    return frame


def _jpeg(image: Image.Image, data: bytes, large: JpegDecoder | None) -> Image.Image:
    scale = _READING_DETAIL * detection_scale(*image.size)
    if image.width * image.height > _PIXELS_KEPT:
        scale = min(scale, 0.499)  # just under a half, since the size is rounded up
    usual = image.mode == "RGB" and data.count(_EXIF) == ("exif" in image.info)
    # With its EXIF hidden, since turning a picture upright is done later, and once.
    if large and usual and _reduction(*image.size) > 1 and "progressive" not in image.info:
        pixels = large(data.replace(_EXIF, bytes(len(_EXIF))), _reduction(*image.size))
        if pixels is not None:
            frame = Image.fromarray(pixels)
            frame.info = image.info
            return frame
    image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
    return image


@contextmanager
def _decoder_errors(data: bytes) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise unidentified(data) from None
    except Image.DecompressionBombError:
        raise _too_many_pixels() from None
    except (BadPost, MemoryError):
        raise
    except Exception as error:  # the decoders raise a dozen types on damaged files
        raise BadPost("corrupt_image", f"The image is damaged: {error}") from error


def _too_many_pixels() -> BadPost:
    return BadPost(
        "too_many_pixels",
        f"The image is over the limit of {MAX_SIDE:,} pixels on a side, {MAX_PIXELS:,} in a frame "
        f"or {MAX_ANIMATION_PIXELS:,} in all.",
    )


def _check_pixels(frame: Image.Image, in_all: int) -> None:
    too_large = frame.width * frame.height > MAX_PIXELS or max(frame.size) > MAX_SIDE
    if too_large or in_all > MAX_ANIMATION_PIXELS:
        raise _too_many_pixels()


def _check_limits(image: Image.Image, data: bytes, file: MeteredFile) -> int:
    """Gives the number of frames."""
    _check_pixels(image, 0)
    if data.startswith(_JPEG_START) and data.count(_JPEG_SCAN) > MAX_JPEG_SCANS:
        raise BadPost("too_large", f"The JPEG is over the limit of {MAX_JPEG_SCANS} scans.")
    if (frames := _frame_count(image, file)) > MAX_FRAMES:
        raise BadPost("too_many_frames", f"The image is over the limit of {MAX_FRAMES:,} frames.")
    _check_pixels(image, frames * image.width * image.height)
    return frames


def _frame_count(image: Image.Image, file: MeteredFile) -> int:
    """Exact up to the limit. GIF and TIFF do not state it, and Pillow would walk the whole file."""
    if image.format not in ("GIF", "TIFF"):
        return getattr(image, "n_frames", 1)
    frames, position = 1, file.tell()
    with Image.open(file) as probe, suppress(EOFError):
        while frames <= MAX_FRAMES:
            if isinstance(probe, GifImageFile):
                probe._seek(frames, update_image=False)  # `seek` would decode it
            else:
                probe.seek(frames)
            frames += 1
    file.seek(position)
    return frames


def upright_turn(frame: Image.Image) -> Image.Transpose | None:
    frame.load()  # which may already turn it, and then clears the orientation
    with suppress(SyntaxError, ValueError, TypeError, struct.error):  # viewers ignore bad EXIF
        return _UPRIGHT.get(frame.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _as_shown(frame: Image.Image, colours: FrameColours, budget: Budget) -> Iterator[Picture]:
    """Browsers apply a gamma or a colour profile, and many other viewers ignore it."""
    turn, deep = upright_turn(frame), frame.mode.startswith(("I", "F"))
    yield from _on_pages(_in_eight_bits(frame) if deep else frame, turn, None)
    seconds = frame.width * frame.height * _SECONDS_FOR_EACH_RECOLOURED_PIXEL
    for recolour in colours.of(frame):
        if budget.afford(seconds, "frames"):
            yield from map(as_the_eye_sees, _on_pages(frame, turn, recolour))


def _on_pages(
    frame: Image.Image, turn: Image.Transpose | None, recolour: Recolouring | None
) -> Iterator[Picture]:
    mode = "RGBA" if frame.has_transparency_data else "RGB"
    frame = _reduced(frame, mode, recolour)
    if turn is not None:
        frame = frame.transpose(turn)
    if mode == "RGB":
        yield np.asarray(frame)
        return
    for page in ("white", "black"):  # light and dark themes each hide text that the other shows
        shown = Image.new("RGB", frame.size, page)
        shown.paste(frame, mask=frame)
        yield np.asarray(shown)


def _reduced(frame: Image.Image, mode: str, recolour: Recolouring | None) -> Image.Image:
    """In `mode`, and as small as leaves enough detail in the part that is inside any border."""
    if (factor := _reduction(*frame.size)) <= 1:
        if recolour:
            return _in_bands(frame, mode, 1, recolour)
        return frame if frame.mode == mode else frame.convert(mode)
    small = _in_bands(frame, mode, factor, recolour)
    height, width = without_border(np.asarray(small.convert("RGB"))).shape[:2]
    least = math.ceil(math.sqrt(frame.width * frame.height / _PIXELS_WITH_BORDER))
    finer = max(least, _reduction(width * factor, height * factor))
    return _in_bands(frame, mode, finer, recolour) if finer < factor else small


def _in_bands(
    frame: Image.Image, mode: str, factor: int, recolour: Recolouring | None
) -> Image.Image:
    """Converted and reduced a band at a time, since each step would copy the whole frame."""
    small = Image.new(mode, (math.ceil(frame.width / factor), math.ceil(frame.height / factor)))
    rows = factor * math.ceil(_BAND_PIXELS / frame.width / factor)
    for top in range(0, frame.height, rows):
        band = frame.crop((0, top, frame.width, min(frame.height, top + rows)))
        band = recolour(band) if recolour else band
        small.paste(band.convert(mode).reduce(factor), (0, top // factor))
    return small


def _reduction(width: int, height: int) -> int:
    for_memory = math.ceil(math.sqrt(width * height / _PIXELS_KEPT))
    return max(for_memory, int(1 / (_READING_DETAIL * detection_scale(width, height))))


def _in_eight_bits(frame: Image.Image) -> Image.Image:
    """Deep grey, which Pillow's own conversion would clip."""
    values = np.asarray(frame)
    grey = cv2.normalize(values.astype(np.float32), np.empty(0), 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    image = Image.fromarray(grey)
    if "transparency" in frame.info:
        image.putalpha(Image.fromarray(values != frame.info["transparency"]))
    return image


def _grid(picture: Picture) -> Picture:
    height, width = picture.shape[:2]
    step = min(round(_CELL / detection_scale(width, height)), height, width)
    # A whole number of cells takes OpenCV's fast path.
    whole = picture[: height - height % step, : width - width % step]
    return resize(whole, width // step, height // step)


def _same(cells: Picture, other: Picture) -> bool:
    return cells.shape == other.shape and bool(cv2.absdiff(cells, other).max() <= _SAME_FRAME)


def without_border(picture: Picture) -> Picture:
    """A wide border would shrink the text out of the detector's sight."""
    # What is inside the border of some of the pixels is inside that of all, and most have none.
    height, width = picture.shape[:2]
    *_, across, down = _unlike_corner(np.ascontiguousarray(picture[::_GLANCE, ::_GLANCE]))
    if 2 * max(0, across - 1) * max(0, down - 1) * _GLANCE**2 >= width * height:
        return picture
    x, y, width, height = _unlike_corner(picture)
    margin = max(16, max(width, height) // 20)
    inside = picture[
        max(0, y - margin) : y + height + margin, max(0, x - margin) : x + width + margin
    ]
    return inside if width and 2 * inside.size < picture.size else picture


def _unlike_corner(picture: Picture) -> cv2.typing.Rect:
    corner = picture[0, 0].astype(np.float64)
    plain = cv2.inRange(picture, corner - _SAME_COLOUR, corner + _SAME_COLOUR)
    return cv2.boundingRect(cv2.bitwise_not(plain))
