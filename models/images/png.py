"""A PNG cut down to the chunks that a browser draws it from.

Pillow refuses a file for a fault in any chunk, and lets a text chunk overrule the real ones: one
named `transparency` or `interlace` changes the pixels. Browsers skip all such chunks.
"""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from PIL import Image, PngImagePlugin

from memetag.models.budget import Budget
from memetag.models.errors import BadPost
from memetag.models.images.decoding_cost import too_many_chunks

START = b"\x89PNG\r\n\x1a\n"
MAX_CHUNKS = 300_000
MAX_PROFILE_BYTES = 32 * 2**20

_SECONDS_FOR_EACH_CHUNK = 2e-6
_SECONDS_FOR_EACH_PROFILE_BYTE = 1e-8
_TRIES_FOR_EACH_KIND = 8
_AS_THEY_ARE = {b"IHDR", b"PLTE", b"IEND", b"IDAT", b"fdAT"}
_ANIMATION = {b"acTL": 8, b"fcTL": 26}  # with their lengths
_COLOURS = {b"gAMA", b"cHRM", b"iCCP"}
_TRANSPARENCY_LENGTHS = {b"\0": range(2, 3), b"\2": range(6, 7), b"\3": range(1, 257)}  # by type
_ZLIB_HEADER = b"\x78\x9c"
_APPLE_ORDER = {"RGB": "BGR", "RGBA": "BGRa"}  # a small "a" is premultiplied


@dataclass(frozen=True)
class PlainPng:
    data: bytes
    colours: dict[str, Any]  # under the names that Pillow gives them
    apple: bool  # CgBI, which Xcode writes and Safari shows

    def restore(self, image: Image.Image) -> None:
        """Tell the image that was opened from `data` what `data` no longer says."""
        image.info.update(self.colours)
        order = _APPLE_ORDER.get(image.mode) if self.apple else None
        if order and isinstance(image, PngImagePlugin.PngImageFile) and image.png:
            image.png.im_rawmode = order
            image.tile = [tile._replace(args=order) for tile in image.tile]


def plain(data: bytes, budget: Budget) -> PlainPng:
    kept: list[bytes | memoryview] = [START]
    seen: set[bytes] = set()
    colours: dict[bytes, list[memoryview]] = {kind: [] for kind in _COLOURS}
    lengths = range(0)
    for kind, chunk in _chunks(data, budget):
        body, early = chunk[8:-4], b"IDAT" not in seen
        if kind == b"IHDR":
            lengths = _TRANSPARENCY_LENGTHS.get(bytes(body[9:10]), lengths)
        elif kind == b"IDAT" and early and b"CgBI" in seen:
            kept.append(_chunk(kind, _ZLIB_HEADER))  # Pillow stops before the missing checksum
        if kind in (b"fcTL", b"fdAT") and b"acTL" not in seen:
            continue
        if kind in _AS_THEY_ARE:
            kept.append(chunk)
        elif len(body) == _ANIMATION.get(kind) and (
            kind == b"fcTL" or (early and kind not in seen)
        ):
            kept.append(_chunk(kind, bytes(body)))  # some viewers play it whatever its checksum
        elif kind in _COLOURS and early:
            colours[kind].append(chunk)
        elif kind == b"eXIf" or (kind == b"tRNS" and early and len(body) in lengths):
            if kind in seen or not _intact(chunk):
                continue
            kept.append(chunk)
        elif kind != b"CgBI" or seen:
            continue
        seen.add(kind)
    return PlainPng(b"".join(kept), _colours(colours, budget), b"CgBI" in seen)


def _chunks(data: bytes, budget: Budget) -> Iterator[tuple[bytes, memoryview]]:
    """Each with its length, kind and checksum. The last may be cut short."""
    at, view = len(START), memoryview(data)
    for _ in range(MAX_CHUNKS):
        if at + 8 > len(data):
            return
        length, kind = struct.unpack_from(">I4s", data, at)
        budget.spend(_SECONDS_FOR_EACH_CHUNK)
        yield kind, view[at : at + length + 12]
        if kind == b"IEND":
            return
        at += length + 12
    raise too_many_chunks()


def _chunk(kind: bytes, body: bytes) -> bytes:
    return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def _intact(chunk: memoryview) -> bool:
    return zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])


def _colours(chunks: dict[bytes, list[memoryview]], budget: Budget) -> dict[str, Any]:
    """The first sound chunk of each kind. A damaged one is next, as some viewers apply it."""

    def bodies(kind: bytes) -> Iterator[bytes]:
        ordered = sorted(chunks[kind], key=_intact, reverse=True)
        return (bytes(chunk[8:-4]) for chunk in ordered[:_TRIES_FOR_EACH_KIND])

    found: dict[str, Any] = {}
    if gamma := next((b for b in bodies(b"gAMA") if len(b) == 4 and any(b)), None):
        found["gamma"] = int.from_bytes(gamma) / 1e5
    if points := next((b for b in bodies(b"cHRM") if len(b) == 32), None):
        found["chromaticity"] = tuple(value / 1e5 for value in struct.unpack(">8i", points))
    if profile := next(filter(None, (_profile(b, budget) for b in bodies(b"iCCP"))), None):
        found["icc_profile"] = profile
    return found


def _profile(body: bytes, budget: Budget) -> bytes | None:
    """Only as much is unpacked as the profile's own header claims."""
    packed = body.partition(b"\0")[2][1:]
    try:
        header = zlib.decompressobj().decompress(packed, 128)
        if header[36:40] != b"acsp":
            return None
        if (size := max(128, int.from_bytes(header[:4]))) > MAX_PROFILE_BYTES:
            limit = MAX_PROFILE_BYTES >> 20
            raise BadPost("too_large", f"The colour profile is over the limit of {limit} MiB.")
        budget.spend(size * _SECONDS_FOR_EACH_PROFILE_BYTE)
        return zlib.decompressobj().decompress(packed, size)
    except zlib.error:
        return None
