"""The process that decodes one clip, for `clips.py`. Nothing else imports FFmpeg.

A few kilobytes of MP4 can make FFmpeg fill gigabytes before it gives a frame. So it runs here,
where the kernel limits its memory and its CPU time, and lets it open no file and no socket.
"""

import io
import json
import math
import resource
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from multiprocessing.connection import Connection
from typing import Any, Self, cast

import av
import cv2
import numpy as np
from av.stream import Discard, Disposition
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from memetag.models.images.clip_changes import Changes, Glimpse

# By codec: its decoder, and the seconds for each pixel of 8 bits in 4:2:0.
_DECODERS = {
    "h264": ("h264", 1.5e-9),
    "hevc": ("hevc", 2.5e-9),
    "vp8": ("libvpx", 2e-9),  # FFmpeg's own decoders of VP8 and VP9 drop the alpha channel
    "vp9": ("libvpx-vp9", 2e-9),
    "av1": ("libdav1d", 2e-9),
    "mpeg4": ("mpeg4", 1e-9),
}
# With no codec allowed, opening a file decodes no frame that has not been paid for.
_OPTIONS = {"protocol_whitelist": "none", "codec_whitelist": "none"}
# Some players ignore an edit list, and show the frames that it hides.
_DEMUXERS = {"mov": {**_OPTIONS, "ignore_editlist": "1"}, "matroska": _OPTIONS}
_CPU_SECONDS = 15  # only a clip that costs far more than its sizes tell gets this far
_MOST_PACKETS = 20_000  # more than any budget covers
_SECONDS_FOR_EACH_PACKET, _SECONDS_FOR_EACH_BYTE = 5e-4, 8e-8
_SECONDS_TO_SHRINK = 0.6e-9  # for each pixel of a frame, to its glimpse
_SECONDS_TO_SHOW = 6e-9  # for each pixel of a frame that is read
_USUAL_SECONDS_TO_READ = 8e-3  # for each frame, of which most are not read
_PIXELS_READ, _PIXELS_GLIMPSED = 1280 * 720, 640 * 360
_MOST_STRETCH = 8
_COLOUR_MATRICES = (0, 1, 2, 4, 5, 6, 7, 9)  # that FFmpeg converts, by their codes in H.273
_SHORTEST_FRAME = 1 / 60  # seconds. Players differ on timestamps that stand still or run back.

_Packets = list[av.Packet[Any]]
_PARENT = 0  # standard input is a socket


@dataclass(frozen=True)
class _Parent:
    connection: Connection

    def tell(self, kind: str, *values: object, body: bytes = b"") -> bytes:
        """Waits for the answer. The parent ends this process when it wants no more."""
        self.connection.send_bytes(json.dumps([kind, *values]).encode() + b"\n" + body)
        return self.connection.recv_bytes()

    def pay(self, seconds: float) -> None:
        self.tell("pay", seconds)


@dataclass(frozen=True, kw_only=True)
class _View:
    """How a player shows a track's frames."""

    stretch: float  # a pixel's width over its height
    transposed: bool
    steps: tuple[int, int]  # down and across: -1 where it is flipped

    @classmethod
    def of(cls, track: av.VideoStream) -> Self:
        matrix = track.cctx.coded_side_data.get("display_matrix")
        a, b, c, d = struct.unpack_from("=2i4x2i", matrix) if matrix else (1, 0, 0, 1)
        transposed = abs(b) > abs(a)
        down, across = (b, c) if transposed else (d, a)
        stretch = float(track.sample_aspect_ratio or track.cctx.sample_aspect_ratio or 1)
        return cls(
            stretch=min(max(stretch, 1 / _MOST_STRETCH), _MOST_STRETCH),
            transposed=transposed,
            steps=(-1 if down < 0 else 1, -1 if across < 0 else 1),
        )

    def size(self, frame: av.VideoFrame, pixels: int) -> tuple[int, int]:
        """Before it is turned, and with no more than about this many pixels."""
        width, height = frame.width * max(1, self.stretch), frame.height / min(1, self.stretch)
        scale = min(1, math.sqrt(pixels / (width * height)))
        return max(2, round(width * scale)), max(2, round(height * scale))

    def upright(self, pixels: NDArray[Any]) -> NDArray[np.uint8]:
        turned = pixels.swapaxes(0, 1) if self.transposed else pixels
        return turned[:: self.steps[0], :: self.steps[1]]


def main(demuxer: str, memory: int, most_memory: int) -> None:
    cv2.setNumThreads(0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS + 1))
    resource.setrlimit(resource.RLIMIT_DATA, (memory, most_memory))
    parent = _Parent(Connection(_PARENT))
    file = io.BytesIO(parent.tell("ready"))
    try:
        with av.open(file, "r", demuxer, container_options=_DEMUXERS[demuxer]) as clip:
            tracks, covers = _contents(clip, parent)
            pixels = max((track.cctx.width * track.cctx.height for track in tracks), default=0)
            memory = int(parent.tell("hold", pixels))
            resource.setrlimit(resource.RLIMIT_DATA, (memory, most_memory))
            packets = _demux(clip, [*tracks, *covers], parent)
            decoding = [_seconds(t, t.cctx, packet) for t in tracks for packet in packets[t]]
            parent.tell("expect", sum(decoding) + len(decoding) * _USUAL_SECONDS_TO_READ)
            for track in tracks:
                _show_changes(track, packets[track], parent)
            for packet in chain.from_iterable(packets[cover] for cover in covers):
                parent.tell("cover", body=bytes(packet))
    except (av.FFmpegError, cv2.error, MemoryError):
        parent.tell("unexamined", "frames")
    parent.tell("done")


def _contents(
    clip: av.container.InputContainer, parent: _Parent
) -> tuple[list[av.VideoStream], list[av.VideoStream]]:
    """The tracks of video that can be decoded, and those of cover art. The rest is named."""
    covers = [s for s in clip.streams.video if Disposition.attached_pic in s.disposition]
    videos = [s for s in clip.streams.video if s not in covers]
    tracks = [s for s in videos if s.cctx and s.cctx.codec.canonical_name in _DECODERS]
    if len(tracks) < len(videos) or (clip.streams.audio and not videos):
        parent.tell("unexamined", "unsupported_media")
    if clip.streams.subtitles:
        parent.tell("unexamined", "subtitles")
    return tracks, covers


def _demux(
    clip: av.container.InputContainer, wanted: list[av.VideoStream], parent: _Parent
) -> dict[av.VideoStream, _Packets]:
    packets: dict[av.VideoStream, _Packets] = {track: [] for track in wanted}
    for stream in clip.streams:
        stream.discard = Discard.none if stream in wanted else Discard.all
    try:
        for count, packet in enumerate(clip.demux(tuple(wanted)) if wanted else ()):
            if count == _MOST_PACKETS:
                parent.tell("unexamined", "frames")
                return packets
            blank = packet.pts is None and not packet.size  # PyAV ends each stream with one
            if packet.stream and not blank:
                packets[packet.stream].append(packet)
    except av.FFmpegError:
        parent.tell("unexamined", "frames")
    # FFmpeg stops, with no error, at a frame that the index puts past the end of the file.
    if any(len(packets[track]) < len(track.index_entries) for track in wanted):
        parent.tell("unexamined", "cut_short")
    return packets


def _seconds(track: av.VideoStream, decoder: av.VideoCodecContext, packet: av.Packet[Any]) -> float:
    """By the size and depth of the decoder's latest frame, which may not be the header's."""
    depth = decoder.format.padded_bits_per_pixel / 12 if decoder.format else 1
    rate = depth * _DECODERS[track.cctx.codec.canonical_name][1] + _SECONDS_TO_SHRINK
    pixels = decoder.width * decoder.height
    return _SECONDS_FOR_EACH_PACKET + packet.size * _SECONDS_FOR_EACH_BYTE + pixels * rate


def _decode(track: av.VideoStream, packets: _Packets, parent: _Parent) -> Iterator[av.VideoFrame]:
    """Like a player, it goes on after a damaged frame."""
    name = _DECODERS[track.cctx.codec.canonical_name][0]
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(name, "r"))
    decoder.width, decoder.height = track.cctx.width, track.cctx.height
    decoder.extradata, decoder.thread_count = track.cctx.extradata, 1
    for packet in (packet for packet in packets if packet.size):  # an empty one would end it
        parent.pay(_seconds(track, decoder, packet))
        try:
            yield from decoder.decode(packet)
        except av.FFmpegError:
            parent.tell("unexamined", "cut_short" if packet.is_corrupt else "frames")
    yield from decoder.decode(None)
    if not decoder.frame_num:  # FFmpeg drops an index that is too large, and gives no error
        parent.tell("unexamined", "frames")


def _show_changes(track: av.VideoStream, packets: _Packets, parent: _Parent) -> None:
    view, changes, scaler = _View.of(track), Changes(parent.pay), VideoReformatter()
    for frame, following in pairwise(chain(_decode(track, packets, parent), [None])):
        assert frame
        seconds = math.inf  # the last frame stays on the screen
        if following:
            ticks = (following.pts or 0) - (frame.pts or 0)
            seconds = max(_SHORTEST_FRAME, ticks * float(track.time_base))
        if frame.colorspace not in _COLOUR_MATRICES:
            frame.colorspace = 1  # BT.709. A wrong matrix only tints the picture.
        alpha = any(component.is_alpha for component in frame.format.components)
        if changes.should_read(_glimpse(frame, alpha, view, scaler), seconds):
            parent.pay(frame.width * frame.height * _SECONDS_TO_SHOW)
            mode, format = ("RGBA", "rgba") if alpha else ("RGB", "rgb24")
            width, height = view.size(frame, _PIXELS_READ)
            shown = frame.reformat(width, height, format, interpolation="BICUBIC", threads=1)
            pixels = view.upright(shown.to_ndarray())
            parent.tell("frame", mode, pixels.shape[1::-1], body=pixels.tobytes())


def _glimpse(frame: av.VideoFrame, alpha: bool, view: _View, scaler: VideoReformatter) -> Glimpse:
    """Words can differ from their background in brightness, in colour or in alpha alone."""
    width, height = (side // 2 * 2 for side in view.size(frame, _PIXELS_GLIMPSED))
    format = "yuva420p" if alpha else "yuv420p"
    small = scaler.reformat(frame, width, height, format, interpolation="AREA", threads=1)
    y, u, v, *a = (
        view.upright(np.asarray(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width])
        for plane in small.planes
    )
    return np.vstack([y, np.hstack([u, v]), *a])


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
