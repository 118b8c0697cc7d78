"""Draws words on a picture, as memes and screenshots have them.

The fonts are Debian's: fonts-liberation2, -dejavu-core, -lato, -open-sans, -league-spartan,
-roboto-unhinted and -comic-neue. The test split has fonts of its own.
"""

import random
import textwrap
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SEEN_FONTS = [
    "LiberationSans-Bold.ttf",
    "LiberationSans-Regular.ttf",
    "DejaVuSans-Bold.ttf",
    "Lato-Black.ttf",
    "OpenSans-CondBold.ttf",
    "LeagueSpartan-Bold.otf",
]
FONTS = {
    "train": SEEN_FONTS,
    "val": SEEN_FONTS,
    "test": ["RobotoCondensed-Bold.ttf", "Roboto-Medium.ttf", "ComicNeue-Bold.otf"],
}
THEMES = [("white", "black"), ("#15202b", "white"), ("black", "#e7e9ea"), ("#f0e0d6", "#800000")]


def meme(text: str, photo: Path, font_file: str, rng: random.Random) -> Image.Image:
    """In white with an outline at the top and bottom, or in black on a bar above the photo."""
    image = Image.open(photo).convert("RGB")
    width = rng.randint(400, 720)
    image = image.resize((width, min(2 * width, round(image.height * width / image.width))))
    text = text.upper() if rng.random() < 0.5 else text
    lines = textwrap.wrap(text, max(rng.randint(20, 32), len(text) // 5))
    widest = max(ImageFont.truetype(font_file, 100).getlength(line) for line in lines)
    font = ImageFont.truetype(font_file, min(width // 11, int(92 * width / widest)))
    style = {"font": font, "align": "center", "anchor": "ma"}
    if rng.random() < 0.25:
        bar = round(1.35 * font.size * len(lines)) + 20
        page = Image.new("RGB", (width, image.height + bar), "white")
        page.paste(image, (0, bar))
        ImageDraw.Draw(page).multiline_text((width / 2, 8), "\n".join(lines), "black", **style)
        return page
    style |= {"fill": "white", "stroke_fill": "black", "stroke_width": max(1, font.size // 14)}
    half = (len(lines) + 1) // 2
    pen = ImageDraw.Draw(image)
    pen.multiline_text((width / 2, 8), "\n".join(lines[:half]), **style)
    bottom = "\n".join(lines[half:])
    pen.multiline_text((width / 2, image.height - 8), bottom, **style | {"anchor": "md"})
    return image


def screenshot(text: str, photo: Path, font_file: str, rng: random.Random) -> Image.Image:
    """A post: a round portrait, the words, and in half of them the photo below."""
    width, size = rng.randint(480, 720), rng.randint(18, 26)
    paper, ink = rng.choice(THEMES)
    lines = textwrap.wrap(text, int(1.6 * (width - 40) / size))
    bottom = 90 + round(1.3 * size * len(lines))
    image = Image.open(photo).convert("RGB")
    below = image.resize((width - 40, rng.randint(220, 380))) if rng.random() < 0.5 else None
    page = Image.new("RGB", (width, bottom + 20 + (below.height if below else 0)), paper)
    circle = Image.new("L", (48, 48))
    ImageDraw.Draw(circle).ellipse((0, 0, 47, 47), 255)
    page.paste(image.resize((48, 48)), (20, 16), circle)
    font = ImageFont.truetype(font_file, size)
    ImageDraw.Draw(page).multiline_text((20, 78), "\n".join(lines), ink, font)
    if below:
        page.paste(below, (20, bottom))
    return page
