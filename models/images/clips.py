"""The frames of an MP4, MOV or WebM that are worth reading, from a process of their own."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe

from PIL import Image

from memetag.models.budget import Budget
from memetag.models.errors import BadPost
from memetag.models.images.decoding_cost import MAX_DECODER_MEMORY
from memetag.models.images.truncation import MP4, WEBM, is_cut_short

MAX_CLIP_PIXELS = 8192 * 4352  # of one frame: 8K

_DEMUXERS = {MP4: "mov", WEBM: "matroska"}
_SECONDS_TO_START = 0.2
_MEMORY_TO_OPEN = 192 * 2**20  # with Python, the libraries and the file
_BYTES_FOR_EACH_PIXEL = 110  # a codec keeps up to 17 frames, of up to 6 bytes for each pixel
_MEMORY_TO_READ = 32 * 2**20  # in this process
_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT)
_DECODER = (sys.executable, "-P", "-m", "memetag.models.images.clip_decoder")


def is_clip(data: bytes) -> bool:
    return any(start.match(data) for start in _DEMUXERS)


def clip_frames(data: bytes, budget: Budget, covers: list[bytes]) -> Generator[Image.Image]:
    """Upright, and while `budget` lasts. The files of its cover art are added to `covers`.

    The decoder asks before each step, and waits while a frame is read.
    """
    budget.spend(_SECONDS_TO_START)
    if is_cut_short(data):
        budget.unexamined.add("cut_short")
    with _decoder(data, budget) as decoder:
        while True:
            header, _, body = decoder.recv_bytes().partition(b"\n")
            answer = b""
            match json.loads(header):
                case ["hold", pixels]:
                    answer = b"%d" % _hold(pixels, budget)
                case ["expect", seconds]:
                    budget.expect(seconds)
                case ["pay", seconds] if not budget.afford(seconds, "frames"):
                    return
                case ["unexamined", cause]:
                    budget.unexamined.add(cause)
                case ["frame", mode, size]:
                    frame = Image.frombytes(mode, size, body)
                    yield frame
                    if mode == "RGBA":
                        yield frame.convert("RGB")  # many players ignore alpha
                case ["cover"]:
                    covers.append(body)
                case ["done"]:
                    return
            decoder.send_bytes(answer)


def _hold(pixels: int, budget: Budget) -> int:
    """The bytes that the decoder may use for frames of this size, once they are free."""
    if pixels > MAX_CLIP_PIXELS:
        raise BadPost(
            "too_many_pixels", f"The clip is over the limit of {MAX_CLIP_PIXELS:,} pixels a frame."
        )
    memory = min(MAX_DECODER_MEMORY, _MEMORY_TO_OPEN + pixels * _BYTES_FOR_EACH_PIXEL)
    budget.hold(memory + _MEMORY_TO_READ)
    return memory


@contextmanager
def _decoder(data: bytes, budget: Budget) -> Iterator[Connection]:
    """If the clip makes it crash or pass a limit, the block ends and `frames` is named."""
    demuxer = next(name for start, name in _DEMUXERS.items() if start.match(data))
    command = [*_DECODER, demuxer, str(_MEMORY_TO_OPEN), str(MAX_DECODER_MEMORY)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each would take its own memory
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(command, stdin=theirs.fileno(), env=environment)
    started = False
    with ours, process:
        try:
            started = bool(ours.recv_bytes())
            ours.send_bytes(data)
            yield ours
        except (EOFError, OSError) as error:
            status = process.wait()
            if not started or status in _FROM_OUTSIDE:
                raise RuntimeError(f"The clip decoder ended with status {status}.") from error
            budget.unexamined.add("frames")
        finally:
            process.kill()
