"""The decoder of libjxl, from the wheel of imagecodecs.

The Python bindings of libjxl cannot list a file's frames without decoding them, give one frame
after another, or limit the memory that a file takes. Its C interface, used here, does all three.
"""

import ctypes
import importlib
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_size_t, c_uint32, c_void_p
from enum import IntEnum
from functools import cache

from memetag.models.errors import BadPost


class Event(IntEnum):
    END = 0
    ERROR = 1
    NEED_MORE_INPUT = 2
    NEED_BUFFER = 5
    BASIC_INFO = 0x40
    COLOUR = 0x100
    FRAME = 0x400
    FULL_IMAGE = 0x1000


class BasicInfo(ctypes.Structure):
    _fields_ = [
        ("_container", c_uint32),
        ("width", c_uint32),
        ("height", c_uint32),
        ("_depth_and_brightness", c_uint32 * 6),
        ("uses_original_profile", c_uint32),  # or else it is in XYB, the space for lossy coding
        ("_preview_and_animation", c_uint32 * 2),
        ("orientation", c_uint32),  # as in EXIF
        ("colour_channels", c_uint32),
        ("extra_channels", c_uint32),
        ("alpha_bits", c_uint32),
        ("_rest", c_uint32 * 35),
    ]


class FrameHeader(ctypes.Structure):
    _fields_ = [
        ("duration", c_uint32),
        ("_timecode_and_name", c_uint32 * 2),
        ("is_last", c_uint32),
        ("_crop", c_uint32 * 3),
        ("width", c_uint32),
        ("height", c_uint32),
        ("_blending", c_uint32 * 5),
    ]


def eight_bits(channels: int) -> bytes:
    """A JxlPixelFormat."""
    return struct.pack("IiiN", channels, 2, 0, 0)


def srgb(*, grey: bool) -> bytes:
    """A JxlColorEncoding: D65, the primaries and the curve of sRGB, and a relative intent."""
    return struct.pack("ii2di6didi0d", grey, 1, 0, 0, 1, *[0] * 6, 13, 0, 1)


@cache
def library() -> ctypes.CDLL:
    """A symbol is looked up in the extension module, and then in the libraries that it links."""
    found = ctypes.CDLL(importlib.import_module("imagecodecs._jpegxl").__file__)
    found.JxlDecoderCreate.restype = found.malloc.restype = c_void_p
    return found


class Heap:
    """libjxl's allocator. A file can hold frames that no header lists, and this bounds them."""

    def __init__(self) -> None:
        self.limit = 0  # bytes at one time
        self.credit = 0  # bytes in all, freed or not, which grow with the work that is done
        self.refused = False
        self._sizes: dict[int, int] = {}
        self._used = 0

    def allocate(self, _: int | None, size: int) -> int | None:
        self.credit -= max(size, 4096)
        if self._used + size > self.limit or self.credit < 0:
            self.refused = True
            return None
        address: int | None = library().malloc(c_size_t(size))
        if address:
            self._sizes[address] = size
            self._used += size
        return address

    def free(self, _: int | None, address: int | None) -> None:
        if address:
            self._used -= self._sizes.pop(address)
            library().free(c_void_p(address))


class Decoder:
    def __init__(self, handle: c_void_p, heap: Heap) -> None:
        self._handle, self._heap = handle, heap

    def call(self, name: str, *arguments: object) -> None:
        """`JxlDecoder<name>`."""
        if getattr(library(), f"JxlDecoder{name}")(self._handle, *arguments):
            raise self._failure()

    def advance(self) -> Event:
        event = Event(library().JxlDecoderProcessInput(self._handle))
        if event in (Event.ERROR, Event.NEED_MORE_INPUT):
            raise self._failure()
        return event

    def _failure(self) -> BadPost:
        if self._heap.refused:
            return BadPost(
                "too_many_pixels",
                "The JPEG XL image takes more to decode than its header implies: save it again.",
            )
        return BadPost("corrupt_image", "The JPEG XL image is damaged.")


@contextmanager
def decoder(data: bytes, heap: Heap, *events: Event) -> Iterator[Decoder]:
    """It runs in the calling thread, stops at `events`, and leaves the pixels unturned."""
    allocate = CFUNCTYPE(c_void_p, c_void_p, c_size_t)(heap.allocate)
    free = CFUNCTYPE(None, c_void_p, c_void_p)(heap.free)
    manager = (c_void_p * 3)(None, ctypes.cast(allocate, c_void_p), ctypes.cast(free, c_void_p))
    if not (handle := c_void_p(library().JxlDecoderCreate(manager))):
        raise MemoryError
    try:
        opened = Decoder(handle, heap)
        opened.call("SubscribeEvents", sum(events))
        opened.call("SetKeepOrientation", True)
        opened.call("SetInput", data, c_size_t(len(data)))
        yield opened
    finally:
        library().JxlDecoderDestroy(handle)
