"""Harmless images, drawn on the spot, for the demo and the tests."""

import io
import random
import textwrap

from PIL import Image, ImageDraw, ImageFont

_SIZE = (640, 520)


def samples() -> dict[str, bytes]:
    return {
        "monday.jpg": draw_meme("me on monday", "waiting for friday", seed=1),
        "tests.jpg": draw_meme("when the tests pass", "on the first try", seed=2),
        "chart.png": _encoded(_chart(), "PNG"),
        "no-text.jpg": draw_meme("", seed=3),
    }


def draw_meme(top: str, bottom: str = "", *, seed: int = 0) -> bytes:
    """A cartoon face with the usual white capitals above and below it, as a JPEG."""
    image = _face(random.Random(seed))
    draw = ImageDraw.Draw(image)
    for words, y, anchor in ((top, 14, "ma"), (bottom, image.height - 14, "md")):
        draw.multiline_text(
            (image.width / 2, y),
            textwrap.fill(words.upper(), 22),
            font=ImageFont.load_default(44),
            anchor=anchor,
            align="center",
            fill="white",
            stroke_width=3,
            stroke_fill="black",
        )
    return _encoded(image, "JPEG")


def _face(rng: random.Random) -> Image.Image:
    width, height = _SIZE
    colours = [(rng.randrange(200), rng.randrange(200), rng.randrange(200)) for _ in range(2)]
    image = Image.new("RGB", _SIZE, colours[0])
    draw = ImageDraw.Draw(image)
    for angle in range(0, 360, 60):
        draw.pieslice((-width, -height, 2 * width, 2 * height), angle, angle + 30, colours[1])
    x, y = width // 2 + rng.randint(-40, 40), height // 2
    draw.circle((x, y), 135, "gold", "black", 5)
    for side in (-50, 50):
        draw.circle((x + side, y - 35), 16, "black")
    draw.chord((x - 75, y - 30, x + 75, y + 95), 0, 180, "darkred")
    return image


def _chart() -> Image.Image:
    image = Image.new("RGB", _SIZE, "white")
    draw = ImageDraw.Draw(image)
    draw.text((30, 24), "Rainfall by month, 2024", "black", ImageFont.load_default(28))
    font = ImageFont.load_default(18)
    for row, (month, rain) in enumerate({"March": 62, "April": 48, "May": 35, "June": 21}.items()):
        y = 110 + 90 * row
        draw.text((30, y + 14), month, "black", font)
        draw.rectangle((110, y, 110 + 7 * rain, y + 50), "steelblue")
        draw.text((120 + 7 * rain, y + 14), f"{rain} mm", "black", font)
    return image


def _encoded(image: Image.Image, format: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format)
    return buffer.getvalue()
