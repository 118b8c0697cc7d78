"""Images that the tests draw."""

import io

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
