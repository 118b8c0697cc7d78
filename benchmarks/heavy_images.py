"""Posts that are within every limit, and as costly as they can be made for one stage or another."""

import io
import random
import string
from collections.abc import Callable, Iterable

import av
from PIL import Image, ImageDraw, ImageFont

HUGE = (10_900, 10_900)  # 119 megapixels
RATE = 30  # frames a second
QUICK = {
    "libx264": {"preset": "veryfast"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "b": "2M"},
    "libsvtav1": {"preset": "11"},
}


def saved(first: Image.Image, format: str, *more: Image.Image, **options) -> bytes:
    file = io.BytesIO()
    if more:
        options |= {"save_all": True, "append_images": more, "duration": 80}
    first.save(file, format, **options)
    return file.getvalue()


def encoded(frames: Iterable[Image.Image], codec: str = "libx264", rate: int = RATE) -> bytes:
    buffer, track = io.BytesIO(), None
    with av.open(buffer, "w", "webm" if "vpx" in codec else "mp4") as file:
        for image in frames:
            track = track or file.add_stream(
                codec, rate, QUICK[codec], width=image.width, height=image.height
            )
            file.mux(track.encode(av.VideoFrame.from_image(image.convert("RGB"))))
        file.mux(track.encode())
    return buffer.getvalue()


def words(letters: int, seed: int = 0, longest: int = 8) -> str:
    rng = random.Random(seed)
    made = (
        "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, longest)))
        for _ in range(letters // 2)
    )
    return " ".join(made)[:letters]


def page(size: tuple[int, int], letters: int, font: int, seed: int = 0) -> Image.Image:
    """Lines of `letters` each, from the top to near the bottom."""
    image = Image.new("L", size, "white")
    draw, face = ImageDraw.Draw(image), ImageFont.load_default(font)
    for y in range(10, size[1] - 5 * font, font * 3 // 2):
        draw.text((10, y), words(letters, seed * 10_000 + y), "black", face)
    return image


def captioned(size: tuple[int, int], mode: str, share: int = 12) -> Image.Image:
    image = Image.new(mode, size, (200, 90, 40, 128)[: len(mode)])
    face = ImageFont.load_default(size[1] // share)
    ImageDraw.Draw(image).text(
        (size[0] / 2, size[1] / 2), "a very large image", "white", face, "mm"
    )
    return image


def huge_webp() -> bytes:
    return saved(captioned(HUGE, "RGBA"), "WEBP", lossless=True, method=1, quality=10)


def ticking_gif(frames: int = 120, size: tuple[int, int] = (900, 1100)) -> bytes:
    """A still page, of about 2,900 letters at this size, under a counter."""
    still = Image.new("L", size, "white")
    still.paste(page((size[0], size[1] - 50), size[0] // 11, 18), (0, 50))
    ticks = [still.copy() for _ in range(frames)]
    for n, tick in enumerate(ticks):
        ImageDraw.Draw(tick).text((10, 10), f"count {n}", "black", ImageFont.load_default(24))
    return saved(ticks[0], "GIF", *ticks[1:])


def moving_gif(frames: int, size: tuple[int, int]) -> bytes:
    """A caption on a background that changes everywhere: an ordinary animated meme."""
    rng, made = random.Random(0), []
    for _ in range(frames):
        cells = Image.frombytes("L", (6, 6), bytes(rng.randint(150, 255) for _ in range(36)))
        made.append(cells.resize(size, Image.Resampling.NEAREST))
        face = ImageFont.load_default(size[0] // 16)
        ImageDraw.Draw(made[-1]).text((10, 10), "when the build is green", "black", face)
    return saved(made[0], "GIF", *made[1:])


def _repeating(format: str, frames: int, side: int, **options) -> bytes:
    two = [captioned((side, side), "RGBA", share) for share in (12, 14)]
    return saved(two[0], format, *(two[n % 2] for n in range(1, frames)), **options)


def _strip(width: int, font: int, mode: str) -> bytes:
    image, part = Image.new("L", (width, 65_535)), page((width, 2000), 2 * width // font, font)
    for y in range(0, image.height, part.height):
        image.paste(part, (0, y))
    if mode == "LA":
        image.putalpha(200)
    return saved(image, "PNG", compress_level=1)


def _pages(make: Callable[[int], Image.Image]) -> bytes:
    return saved(make(0), "GIF", *map(make, range(1, 16)))


def _many_scans() -> bytes:
    data = saved(captioned(HUGE, "RGB"), "JPEG", progressive=True, subsampling=0)
    return data[:-2] + data[data.rfind(b"\xff\xda") : -2] * 30 + data[-2:]


def _chinese() -> str:
    return "".join(map(chr, random.Random(0).choices(range(0x4E00, 0x9FA0), k=13_000)))


# Each gives an image and an overlay_text.
WORST: dict[str, Callable[[], tuple[bytes, str | None]]] = {
    "transparent WebP, 119 MP": lambda: (huge_webp(), None),
    "transparent PNG, 119 MP, wide border": lambda: (
        saved(captioned(HUGE, "RGBA", 200), "PNG", compress_level=1),
        None,
    ),
    "transparent TIFF, 119 MP, one strip": lambda: (
        saved(captioned(HUGE, "RGBA"), "TIFF", compression="tiff_adobe_deflate", strip_size=2**30),
        None,
    ),
    "transparent AVIF, 69 MP": lambda: (
        saved(captioned((8300, 8300), "RGBA"), "AVIF", speed=10, subsampling="4:4:4"),
        None,
    ),
    "JPEG, 119 MP, 40 scans": lambda: (_many_scans(), None),
    "animated WebP, 5 frames of 62 MP": lambda: (
        _repeating("WEBP", 5, 7900, lossless=True, method=0, quality=0),
        None,
    ),
    "GIF, 2,000 frames that repeat": lambda: (_repeating("GIF", 2000, 400), None),
    "transparent strip of text, 118 MP": lambda: (_strip(1800, 40, "LA"), None),
    "narrow strip of small text": lambda: (_strip(540, 11, "L"), None),
    "GIF, still page with a counter": lambda: (ticking_gif(), None),
    "GIF, a new page in each frame": lambda: (_pages(lambda n: page((900, 900), 130, 13, n)), None),
    "GIF, upside-down pages": lambda: (
        _pages(lambda n: page((900, 900), 130, 13, n).rotate(173, fillcolor="white")),
        None,
    ),
    "GIF, 120 moving frames, one caption": lambda: (moving_gif(120, (500, 500)), None),
    "GIF, 200 large moving frames": lambda: (moving_gif(200, (1000, 1000)), None),
    "150 frames, 20,000 letters of overlay": lambda: (moving_gif(150, (200, 200)), words(20_000)),
    "150 frames, 39,000 bytes of Chinese": lambda: (moving_gif(150, (200, 200)), _chinese()),
    "MP4, 3 frames of 8K": lambda: (encoded([captioned((7680, 4320), "RGB")] * 3), None),
    "MP4, a new page in each frame": lambda: (
        encoded(page((1280, 720), 90, 24, n) for n in range(30)),
        None,
    ),
}
