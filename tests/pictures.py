"""Images that the tests draw."""

import io

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

LINES = ["the quick brown fox", "jumps over the lazy dog"]
CAPTION = "\n".join(LINES)


def card(
    text=CAPTION, size=(640, 400), *, mode="RGB", paper="white", ink="black", font=40, at=None
):
    image = Image.new(mode, size, paper)
    centre = at or (size[0] / 2, size[1] / 2)
    ImageDraw.Draw(image).multiline_text(
        centre, text, ink, ImageFont.load_default(font), "mm", spacing=font // 2
    )
    return image


def scene(size, seed=0):
    """Soft blotches of colour: no text, and no plain border."""
    cells = np.random.default_rng(seed).integers(150, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.BILINEAR)


def write_on(image, text, at, font):
    ImageDraw.Draw(image).multiline_text(
        at, text, "black", ImageFont.load_default(font), "mm", spacing=font // 2
    )
    return image


def encode(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def animation(frames, format):
    return encode(frames[0], format, save_all=True, append_images=frames[1:], duration=80)


def clip(frames, format="mp4", *, rate=25, codec=None, **options):
    """An "mp4", "mov" or "webm" of these images, whose sides must be even."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format, container_options=options) as file:
        write_track(file, add_track(file, frames[0], rate, codec), frames)
    return buffer.getvalue()


def add_track(file, first, rate=25, codec=None):
    codec = codec or ("libvpx-vp9" if file.format.name == "webm" else "libx264")
    quick = {"x26": {"preset": "veryfast"}, "vpx": {"crf": "23", "deadline": "realtime"}}
    track = file.add_stream(codec, rate, quick.get(codec[3:6]))
    track.cctx.width, track.cctx.height = first.size
    track.cctx.pix_fmt = "yuva420p" if first.mode == "RGBA" else "yuv420p"
    track.cctx.thread_count = 1
    return track


def write_track(file, track, frames):
    for image in frames:
        file.mux(track.encode(av.VideoFrame.from_ndarray(np.array(image.convert("RGBA")), "rgba")))
    file.mux(track.encode())
