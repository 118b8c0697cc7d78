"""JPEG XL as a Pillow image whose frames are decoded in order, when they are asked for."""

import ctypes
import io
from collections.abc import Generator
from ctypes import byref, c_size_t
from typing import Any

from PIL import ExifTags, Image, ImageFile

from memetag.models.errors import BadPost
from memetag.models.images import libjxl
from memetag.models.images.libjxl import Event

STARTS = (b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n")  # a bare codestream, and a container

_HEAP_FOR_ANY_FILE = 96 * 2**20  # for the profile, the tables, and the patches that repeat
# libjxl keeps up to four earlier layers to blend with, as 32-bit samples.
_HEAP_FOR_EACH_SAMPLE = {"lossy": 5.5, "lossless": 9, "layered": 28}
_CREDIT_FOR_EACH_SAMPLE, _CREDIT_FOR_EACH_LAYER = 32, 4 * 2**20
_MAX_LAYERS = 10_000
_OUTPUT_PROFILE = 1  # of the pixels that the decoder gives, and not of those that were encoded
_SCREEN_NITS = 255


class JpegXlFile(ImageFile.ImageFile):
    """Opening it reads the headers alone. `n_frames` is exact up to `most_frames`."""

    format = "JXL"

    def __init__(self, file: io.BytesIO, most_frames: int) -> None:
        self._data, self._most_frames = file.getvalue(), most_frames
        self._header, self._heap = libjxl.BasicInfo(), libjxl.Heap()
        self._layers: list[list[int]] = []  # for each frame, the pixels of those that make it up
        self._frame, self._decoded = 0, -1
        self._remaining = self._frames()
        super().__init__(file)

    @property
    def channels(self) -> int:
        return int(self._header.colour_channels + self._header.extra_channels)

    @property
    def lossy(self) -> bool:
        """Or a repacked JPEG, which is as quick to decode."""
        return not self._header.uses_original_profile or self._repacked

    @property
    def coded_pixels(self) -> int:
        """Of the frame that the image is at. A layer may be far larger than the picture."""
        return sum(self._layers[self._frame])

    def tell(self) -> int:
        return self._frame

    def seek(self, frame: int) -> None:
        if not self._frame <= frame < self.n_frames:
            raise EOFError("There is no such later frame.")
        self._frame = frame

    def load(self) -> Any:
        while self._decoded < self._frame:
            self.im = next(self._remaining).im
            self._decoded += 1
        return Image.Image.load(self)

    def close(self) -> None:
        self._remaining.close()

    def _open(self) -> None:
        self._repacked = b"jbrd" in self._data
        self._read_headers()
        header = self._header
        self._size = header.width, header.height
        self._mode = "RGBA" if header.alpha_bits else "RGB"
        self.n_frames = len(self._layers)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = header.orientation
        self.info["exif"] = exif.tobytes()
        layers = [pixels for frame in self._layers for pixels in frame]
        kind = "layered" if len(layers) > 1 else "lossy" if self.lossy else "lossless"
        samples = max(layers) * max(3, self.channels)
        self.heap_limit: int = _HEAP_FOR_ANY_FILE + int(samples * _HEAP_FOR_EACH_SAMPLE[kind])

    def _read_headers(self) -> None:
        heap, layer, layers = libjxl.Heap(), libjxl.FrameHeader(), []
        heap.limit = heap.credit = _HEAP_FOR_ANY_FILE
        with libjxl.decoder(self._data, heap, Event.BASIC_INFO, Event.FRAME) as decoder:
            decoder.call("SetCoalescing", False)
            decoder.advance()
            decoder.call("GetBasicInfo", byref(self._header))
            canvas = self._header.width * self._header.height
            for _ in range(_MAX_LAYERS):
                decoder.advance()
                decoder.call("GetFrameHeader", byref(layer))
                layers.append(max(canvas, layer.width * layer.height))
                if layer.duration or layer.is_last:
                    self._layers.append(layers)
                    layers = []
                if layer.is_last or len(self._layers) > self._most_frames:
                    return
        raise BadPost("too_many_frames", f"The image is over the limit of {_MAX_LAYERS:,} layers.")

    def _frames(self) -> Generator[Image.Image, None, None]:
        heap = self._heap
        heap.limit, heap.credit = self.heap_limit, 2 * self.heap_limit
        with libjxl.decoder(self._data, heap, Event.COLOUR, Event.FULL_IMAGE) as decoder:
            decoder.call("SetUnpremultiplyAlpha", True)
            decoder.advance()
            self._choose_colours(decoder)
            for layers in self._layers:
                heap.credit += sum(layers) * max(3, self.channels) * _CREDIT_FOR_EACH_SAMPLE
                heap.credit += len(layers) * _CREDIT_FOR_EACH_LAYER
                yield self._next_frame(decoder)

    def _choose_colours(self, decoder: libjxl.Decoder) -> None:
        if not self._header.uses_original_profile:
            grey = self._header.colour_channels == 1
            decoder.call("SetPreferredColorProfile", libjxl.srgb(grey=grey))
            decoder.call("SetDesiredIntensityTarget", ctypes.c_float(_SCREEN_NITS))
        size = c_size_t()
        decoder.call("GetICCProfileSize", _OUTPUT_PROFILE, byref(size))
        profile = ctypes.create_string_buffer(size.value)
        decoder.call("GetColorAsICCProfile", _OUTPUT_PROFILE, profile, size)
        if profile.raw[16:20] == b"CMYK":  # the decoder would leave out all that is in black ink
            raise BadPost("unsupported_format", "JPEG XL in CMYK is not supported: use RGB.")
        self.info["icc_profile"] = profile.raw

    def _next_frame(self, decoder: libjxl.Decoder) -> Image.Image:
        channels = len(self.mode)
        pixels = ctypes.create_string_buffer(self.width * self.height * channels)
        decoder.advance()
        decoder.call(
            "SetImageOutBuffer", libjxl.eight_bits(channels), pixels, c_size_t(len(pixels))
        )
        decoder.advance()
        return Image.frombytes(self.mode, self.size, memoryview(pixels))
