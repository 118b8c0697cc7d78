"""Draws strips of text in many scripts, fonts and styles, each with the mask of its ink."""

import random
import re
import subprocess
import unicodedata
from functools import cache

import cv2
import numpy as np
import wordfreq
from PIL import Image, ImageDraw, ImageFont

HEIGHT, WIDTH = 48, 192
# For each script: its share of the strips, and languages that are written in it.
SCRIPTS = {
    "latin": (5, "en en en en en es fr de pt pl tr cs ro"),
    "han": (1, "zh ja"),
    "vietnamese": (2, "vi"),
    "cyrillic": (3, "ru ru ru uk bg mk"),
    "greek": (2.5, "el"),
    "arabic": (1.2, "ar ar ar fa ur"),
    "hebrew": (1.2, "he"),
    "devanagari": (1.2, "hi"),
    "korean": (1.2, "ko"),
    "thai": (1.4, "th"),
    "other": (3.5, "ta ta bn bn am am te kn ml gu pa or si my km lo ka ka hy hy bo"),
}
# The letters of languages that wordfreq lacks, from which words are made at random.
LETTERS = {
    "th": (0xE01, 0xE4C), "am": (0x1200, 0x1357), "te": (0xC05, 0xC4D), "kn": (0xC85, 0xCCD),
    "ml": (0xD05, 0xD4D), "gu": (0xA85, 0xACD), "pa": (0xA05, 0xA4D), "or": (0xB05, 0xB4D),
    "si": (0xD85, 0xDDE), "my": (0x1000, 0x1032), "km": (0x1780, 0x17C7), "lo": (0xE99, 0xECB),
    "ka": (0x10D0, 0x10F0), "hy": (0x561, 0x586), "bo": (0xF40, 0xF7C),
}  # fmt: skip
COMMON_THAI = "านรอกเงมยวดทลสตะบคแหปไพจขใชโ"
# The fonts of benchmarks/reading_scripts.py, and their close relatives.
HELD_OUT = re.compile(
    "Roboto|Liberation|Open Sans|Kacst|Amiri|Lemonada|Nachlieli|Frank Ruehl|Lohit|Gargi|Sarai|"
    "Nanum|Garuda|Loma|Kinnari|Abyssinica"
)
UNUSUAL = re.compile("Hairline|Thin|ExtraLight|Math|Stam|Rashi|Euljiro|CJK (HK|TC)|Mono CJK")
SIZE = 40


@cache
def fonts(language):
    pattern = f":lang={'zh-cn' if language == 'zh' else language}:scalable=true:color=false"
    listing = subprocess.check_output(
        ["fc-list", pattern, "--format=%{file}|%{index}|%{family} %{style}\n"], text=True
    )
    found = {}
    for file, index, name in sorted(line.split("|") for line in listing.splitlines()):
        if not HELD_OUT.search(name) and not UNUSUAL.search(name) and file[-3:] != "pfb":
            weight = (3 if re.search("Bold|Black|Heavy", name) else 1) * (
                0.25 if re.search("Italic|Oblique|Mono|Serif|^BM|^Un|CJK", name) else 1
            )
            # Noto is the default on many phones, and one of few families for some scripts.
            found[file, int(index)] = weight * (3 if name.startswith("Noto") else 1)
    return list(found), list(found.values())


@cache
def font(file, index):
    return ImageFont.truetype(file, SIZE, index)


@cache
def words(language):
    if language not in LETTERS:
        common = wordfreq.top_n_list(language, 4000)
        latin = language in SCRIPTS["latin"][1].split() or language == "vi"
        kept = [w for w in common if w[0].isalpha() and (latin or not w.isascii())]
        return [re.sub("σ$", "ς", word) for word in kept]  # noqa: RUF001
    block = [chr(code) for code in range(LETTERS[language][0], LETTERS[language][1] + 1)]
    letters = [c for c in block if c.isalpha()] + list(COMMON_THAI * 4 * (language == "th"))
    marks = [c for c in block if unicodedata.category(c)[0] == "M"]
    rng, marks = random.Random(0), marks + [""] * (2 * len(marks) + 1)
    return [
        "".join(rng.choice(letters) + rng.choice(marks) for _ in range(rng.randint(2, 8)))
        for _ in range(4000)
    ]


def phrase(language, rng):
    known, text = words(language), ""
    length = rng.choice([4, 8, 12, 12, 12, 12])
    while len(text) < length:
        text += known[int(len(known) * rng.random() ** 2)]
        text += rng.choice([",", ".", "!", "?", f" {rng.randrange(100)}", *[""] * 40])
        text += "" if language in ("zh", "ja", "th") else " "
    if language == "en" and rng.random() < 0.06:
        text = "".join(rng.choices("0123456789012345 .,:/%$-", k=11)) + "1"
    if (case := rng.random()) < 0.5 and language != "ka":
        if language == "el":  # its capitals have no accents
            text = unicodedata.normalize("NFD", text).replace("\u0301", "")
        text = text.upper()
    elif case < 0.65:
        text = text.capitalize()
    return text.strip()[:16]


def letters(text, language, rng):
    """Their mask, with no margin, or None if they hardly show."""
    [chosen] = rng.choices(*fonts(language))
    image = Image.new("L", ((len(text) + 1) * SIZE, 3 * SIZE))
    ImageDraw.Draw(image).text((8, 2 * SIZE), text, 255, font(*chosen), "ls")
    x, y, width, height = cv2.boundingRect(mask := np.asarray(image))
    if height < 12:
        return None
    mask = mask[max(0, y - 1) : y + height + 1, x - min(x, 1) : x + width + 1]
    if rng.random() < 0.2:  # as heavy as Impact
        mask = cv2.dilate(mask, np.ones((2, rng.randint(2, 3)), np.uint8))
    return mask


def colour(rng):
    return np.array([rng.randrange(256) for _ in range(3)], np.float32)


def colours(paper, rng):
    """Of the ink, and of its outline or None."""
    white, black = np.full(3, rng.uniform(235, 255), "f"), np.full(3, rng.uniform(0, 25), "f")
    if (style := rng.random()) < 0.35:
        return white, black
    if style < 0.43:
        return black, white
    outlined = style < 0.6
    behind = rng.choice([white, black, black, colour(rng)]) if outlined else paper.mean((0, 1))
    while True:
        ink = rng.choice([white, black, colour(rng), np.array([255, 235, 20], "f")])
        if abs(ink.mean() - behind.mean()) > 70:
            return ink, behind if outlined else None


def background(photos, size, rng):
    if rng.random() < 0.3:
        plain = rng.choice([np.full(3, 255), np.zeros(3), colour(rng)])
        return np.full((*size[::-1], 3), plain, np.float32)
    photo = rng.choice(photos)
    width = rng.randint(40, photo.shape[1])
    height = min(width // 4, len(photo))
    x, y = rng.randint(0, photo.shape[1] - width), rng.randint(0, len(photo) - height)
    return cv2.resize(photo[y : y + height, x : x + width], size).astype(np.float32)


def painted(paper, mask, ink):
    alpha = mask.astype(np.float32) / 255
    return cv2.blendLinear(paper, np.full_like(paper, ink), 1 - alpha, alpha)


def strip(script, photos, rng):
    """`WIDTH` pixels of a line in this script, and of its ink."""
    language, mask = rng.choice(SCRIPTS[script][1].split()), None
    while mask is None:
        mask = letters(phrase(language, rng), language, rng)
    if script == "latin" and rng.random() < 0.03:
        mask = mask[::-1, ::-1]
    pixels, ink = line(mask, photos, rng)
    start = rng.randint(0, max(0, ink.shape[1] - WIDTH))
    # The reader repeats a short line.
    return (a.take(range(start, start + WIDTH), 1, mode="wrap") for a in (pixels, ink))


def line(mask, photos, rng):
    """A strip as the reader cuts it, and its ink without that of the lines above and below."""
    height = int(HEIGHT / rng.uniform(1.1, 2.2))
    width = max(1, int(mask.shape[1] * height / len(mask) * rng.uniform(0.62, 1.2)))
    mask = cv2.resize(mask, (width, height), interpolation=cv2.INTER_AREA)
    x = rng.uniform(1, 16)
    size = (int(x + width + rng.uniform(3, 16)), HEIGHT)
    y, tilt = (HEIGHT - height) * rng.uniform(0.3, 0.7), rng.gauss(0, 1.5 / max(width, WIDTH))

    def placed(mask, right=0.0, down=0.0):
        matrix = np.array([[1, 0, x + right], [tilt, 1, y + down - tilt * width / 2]])
        return cv2.warpAffine(mask, matrix, size)

    every = ink = placed(mask)
    for side in (-1, 1):
        if rng.random() < 0.35:
            beside = placed(mask, rng.uniform(-50, 50), side * height * rng.uniform(1.12, 1.6))
            every = np.maximum(every, beside)
    paper = background(photos, size, rng)
    fill, outline = colours(paper, rng)
    if outline is not None:
        distance = cv2.distanceTransform((every < 128).astype(np.uint8), cv2.DIST_L2, 5)
        around = 255 * np.clip(rng.uniform(1.5, 5.5) - distance, 0, 1)
        if rng.random() < 0.2:  # a shadow
            around = np.roll(cv2.GaussianBlur(around, (5, 5), 0), rng.randint(0, 2), (0, 1))
        paper = painted(paper, around, outline)
    pixels = painted(paper, every, fill).astype(np.uint8)
    scale = min(1, rng.uniform(0.33, 1.3))
    small = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    _, jpeg = cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, rng.randint(40, 95)])
    small = cv2.imdecode(jpeg, cv2.IMREAD_COLOR)
    return cv2.resize(small, size, interpolation=cv2.INTER_CUBIC), ink
