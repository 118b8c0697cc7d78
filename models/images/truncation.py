"""Whether an image or a clip ends before its format says that it should. Nothing is decoded."""

import re
from collections.abc import Callable, Iterator
from typing import Literal

# A file with more parts than this is not walked to its end, and so is not known to be whole.
_MAX_PARTS = 100_000
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # not stuffing, padding or a restart
# AVIF and HEIC are made of the same boxes as MP4. An old MOV may start with any box.
_HEIF = rb"ftyp(?:avi[fs]|m[is]f1|he[iv][cxms])"
MP4 = re.compile(rb"(?s)[\0\1]...(?!%b)(?:ftyp|moov|mdat|wide|free|skip)" % _HEIF)
WEBM = re.compile(rb"\x1a\x45\xdf\xa3")


def is_cut_short(data: bytes) -> bool:
    """False for a format that is not known. Bytes after a file's proper end do not matter."""
    return not data or any(
        start.match(data) and not is_whole(data) for start, is_whole in _FORMATS.items()
    )


def _jpeg(data: bytes) -> bool:
    """Segments are stepped over, since a thumbnail in one has an end marker of its own."""
    at = 2
    for _ in range(_MAX_PARTS):
        if not (marker := _JPEG_MARKER.search(data, at)):
            break
        if marker[0] == b"\xff\xd9":
            return True
        at = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
    return False


def _gif(data: bytes) -> bool:
    def palette(flags: bytes) -> int:
        return 6 << (flags[0] & 7) if flags >= b"\x80" else 0

    if data.endswith(b"\0;"):  # if that is by chance, it is inside a frame, which will not decode
        return True
    at, in_block = 13 + palette(data[10:11]), False
    for _ in range(_MAX_PARTS):
        if at >= len(data):
            break
        if in_block:
            at, in_block = at + 1 + data[at], data[at] > 0
        elif data[at] == ord(";"):
            return True
        elif data[at] == ord(","):  # a frame
            at, in_block = at + 11 + palette(data[at + 9 : at + 10]), True
        elif data[at] == ord("!"):  # an extension
            at, in_block = at + 2, True
        else:
            at += 1
    return False


def _boxes(data: bytes) -> Iterator[tuple[bytes, int]]:
    """The kind of each, and where it says that it ends."""
    at = 0
    for _ in range(_MAX_PARTS):
        size, kind = int.from_bytes(data[at : at + 4]), data[at + 4 : at + 8]
        at += int.from_bytes(data[at + 8 : at + 16]) if size == 1 else size
        yield kind, at
        if not size or at >= len(data):  # a size of 0 means all the rest
            break


def _heif(data: bytes) -> bool:
    """AVIF and HEIC: the box that describes the pictures and the box that holds them."""
    missing = {b"meta", b"mdat"}
    for kind, end in _boxes(data):
        missing.discard(kind)
        if not missing:
            return end <= len(data)
    return False


def _mp4(data: bytes) -> bool:
    """In fragments, each `moof` describes the `mdat` after it."""
    ends = {kind: end for kind, end in _boxes(data) if kind in (b"moov", b"moof", b"mdat")}
    if b"moov" not in ends or b"mdat" not in ends:
        return False
    return ends.get(b"moof", 0) <= ends[b"mdat"] and max(ends.values()) <= len(data)


def _webm(data: bytes) -> bool:
    """Its header and its segment. A live recording does not state its length, and passes."""
    at = 0
    for _ in range(2):
        if len(data) <= at + 4:
            return False
        width = min(8, 9 - data[at + 4].bit_length())  # of the size, which follows a 4-byte name
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(data[at + 4 : at + 4 + width]) & unknown
        at += 4 + width + (0 if size == unknown else size)
    return at <= len(data)


def _jpeg_xl(data: bytes) -> bool:
    """The picture is in one box, or in several of which the last is marked."""
    at = 0
    for _ in range(_MAX_PARTS):
        size, kind, body = int.from_bytes(data[at : at + 4]), data[at + 4 : at + 8], at + 8
        if size == 1:
            size, body = int.from_bytes(data[body : body + 8]), body + 8
        at += size
        if kind == b"jxlc" or (kind == b"jxlp" and data[body : body + 1] >= b"\x80"):
            return at <= len(data)
        if not size or at >= len(data):
            break
    return False


def _tiff(data: bytes) -> bool:
    """Every page's directory is there. A page whose pixels are not will not decode."""
    order: Literal["little", "big"] = "little" if data.startswith(b"II") else "big"
    link, seen = 4, set[int]()
    while link + 4 <= len(data) and len(seen) < _MAX_PARTS:
        page = int.from_bytes(data[link : link + 4], order)
        if not page or page in seen:
            return True
        seen.add(page)
        link = page + 2 + 12 * int.from_bytes(data[page : page + 2], order)
    return False


_FORMATS: dict[re.Pattern[bytes], Callable[[bytes], bool]] = {
    re.compile(rb"\xff\xd8"): _jpeg,
    re.compile(rb"\x89PNG"): lambda data: data.rfind(b"\0\0\0\0IEND") > 0,
    re.compile(rb"GIF8"): _gif,
    re.compile(rb"RIFF"): lambda data: len(data) >= 8 + int.from_bytes(data[4:8], "little"),
    re.compile(rb"(?s)....%b" % _HEIF): _heif,
    MP4: _mp4,
    WEBM: _webm,
    # A JPEG XL with no container does not state its length. If it is cut, it will not decode.
    re.compile(rb"\0\0\0\x0cJXL "): _jpeg_xl,
    re.compile(rb"BM"): lambda data: len(data) >= int.from_bytes(data[2:6], "little"),
    re.compile(rb"II\*\0|MM\0\*"): _tiff,
}
