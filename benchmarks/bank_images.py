"""The images of `bank_copies.py`: edited copies of a meme, and captions with another meaning."""

import io
import random
import re
from collections.abc import Callable

from PIL import Image, ImageDraw, ImageEnhance, ImageFont, ImageOps

FONT = "LiberationSans-Regular.ttf"
HANDLES = ["@dailylaughs", "@the.meme.vault", "u/quiet_otter", "@mark_b1987", "@NightOwlPosts"]
WATERMARKS = [*HANDLES, "memezone.net", "ifunny.co", "made with mematic", "fb.com/bestjokes"]
NAMES = ["Sam Porter", "Daily Laughs", "Maria Okafor", "meme vault", "J. Lindqvist"]
FOOTERS = ["Like     Comment     Share", "2,481 likes", "312 Retweets   1.4K Likes", "Reply   3h"]
AUXILIARY = re.compile(r"(?i)\b(is|are|was|were|do|does|did|should|would|could|have|has)\b(?!\S)")
PAIRS = (
    "love/hate good/bad men/women man/woman best/worst always/never black/white right/wrong "
    "live/die all/no you/they my/your he/she we/they happy/sad more/less first/last can/can't "
    "like/dislike with/without boy/girl mom/dad up/down in/out start/stop day/night new/old"
)
OPPOSITES = {a: b for pair in PAIRS.split() for a, b in (pair.split("/"), pair.split("/")[::-1])}
WORD = re.compile(r"(?<!\S)[A-Za-z]{2,}(?![^\s,!?])")  # not a part of an address or a handle


def jpeg(image: Image.Image, quality: int = 85) -> bytes:
    buffer = io.BytesIO()
    image.convert("RGB").save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def border(image: Image.Image, rng: random.Random) -> Image.Image:
    return ImageOps.expand(image, rng.choice([10, 25, 50]), rng.choice(["white", "black", "red"]))


def crop(image: Image.Image, rng: random.Random) -> Image.Image:
    """5% of the width and of the height, shared at random between the sides."""
    x, y = (rng.uniform(0, 0.05) * side for side in image.size)
    return image.crop((x, y, x + 0.95 * image.width, y + 0.95 * image.height))


def screenshot(image: Image.Image, rng: random.Random) -> Image.Image:
    """In a phone's feed, with a clock, the poster and the buttons."""
    paper, ink = rng.choice([("white", "#222"), ("#15202b", "#ddd"), ("black", "white")])
    inner = image.resize((560, round(560 * image.height / image.width)), Image.Resampling.LANCZOS)
    page = Image.new("RGB", (600, inner.height + 220), paper)
    page.paste(inner, (20, 130))
    pen, font = ImageDraw.Draw(page), ImageFont.truetype(FONT, 19)
    pen.text((20, 8), f"{rng.randint(1, 12)}:{rng.randint(10, 59)}", ink, font)
    pen.text((530, 8), f"{rng.randint(10, 99)}%", ink, font)
    pen.ellipse((20, 60, 72, 112), "#4a90d9")
    pen.text((84, 62), rng.choice(NAMES), ink, font)
    pen.text((84, 88), rng.choice(HANDLES), "grey", font)
    pen.text((20, inner.height + 155), rng.choice(FOOTERS), "grey", font)
    return page


def recolour(image: Image.Image, rng: random.Random) -> Image.Image:
    if rng.random() < 0.4:
        return image.convert("L")
    hue, *rest = image.convert("HSV").split()
    turn = rng.randint(40, 215)
    return Image.merge("HSV", [hue.point(lambda value: (value + turn) % 256), *rest])


def watermark(image: Image.Image, rng: random.Random) -> Image.Image:
    """Anywhere, so that it may lie across the caption."""
    marked, font = image.copy(), ImageFont.truetype(FONT, max(12, image.width // 26))
    place = rng.uniform(0.02, 0.6) * image.width, rng.uniform(0.02, 0.93) * image.height
    ImageDraw.Draw(marked, "RGBA").text(
        place, rng.choice(WATERMARKS), "#ffffffd0", font, stroke_width=1, stroke_fill="#00000080"
    )
    return marked


def scaled(image: Image.Image, across: float, down: float) -> Image.Image:
    size = round(image.width * across), round(image.height * down)
    return image.resize(size, Image.Resampling.LANCZOS)


EDITS: dict[str, Callable[[Image.Image, random.Random], bytes]] = {
    "border": lambda image, rng: jpeg(border(image, rng)),
    "5% crop": lambda image, rng: jpeg(crop(image, rng)),
    "screenshot": lambda image, rng: jpeg(screenshot(image, rng)),
    "mirrored": lambda image, _: jpeg(ImageOps.mirror(image)),
    "recoloured": lambda image, rng: jpeg(recolour(image, rng)),
    "watermark": lambda image, rng: jpeg(watermark(image, rng)),
    "70% size, JPEG 40": lambda image, _: jpeg(scaled(image, 0.7, 0.7), 40),
    "stretched by 25%": lambda image, rng: jpeg(scaled(image, *rng.sample([1, 1.25], 2))),
    "turned by 3°": lambda image, rng: jpeg(
        image.rotate(rng.choice([-3, 3]), Image.Resampling.BICUBIC, expand=True)
    ),
    "lighter or darker": lambda image, rng: jpeg(
        ImageEnhance.Brightness(image).enhance(rng.choice([0.65, 1.35]))
    ),
}


def negated(text: str, rng: random.Random) -> str | None:
    if not (verbs := list(AUXILIARY.finditer(text))):
        return None
    end, negation = rng.choice(verbs).end(), rng.choice([" not", "n't", " never"])
    return text[:end] + (negation.upper() if text.isupper() else negation) + text[end:]


def reworded(text: str, other: str, rng: random.Random) -> str | None:
    """One word becomes its opposite or, where none has one, a word of the `other` caption."""
    words, new = list(WORD.finditer(text)), WORD.findall(other)
    if not (words and new):
        return None
    word = rng.choice([each for each in words if each[0].lower() in OPPOSITES] or words)
    choice = OPPOSITES.get(word[0].lower()) or rng.choice(new).lower()
    if choice == word[0].lower():
        return None
    choice = choice.upper() if word[0].isupper() else choice
    return text[: word.start()] + choice + text[word.end() :]
