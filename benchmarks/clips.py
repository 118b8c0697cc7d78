"""What clips cost beside their estimates, and whether a brief caption in real footage is read.

python benchmarks/clips.py costs [FOOTAGE] [--keep FOLDER]
python benchmarks/clips.py captions FOOTAGE

FOOTAGE is a folder of videos in any format. `costs` exits with 1 if a bound is passed.
"""

import argparse
import io
import random
import struct
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import av
import numpy as np
from heavy_images import RATE, captioned, encoded, page
from heavy_posts import MOST_CPU_SECONDS, cpu_seconds
from PIL import Image, ImageDraw, ImageFont
from rapidfuzz import fuzz

import memetag
from memetag.models import extraction
from memetag.models.budget import READING_SECONDS, Budget
from memetag.samples import draw_meme

CAPTION, OTHER = "when the build is green", "nobody waters my plants"
HD, FULL_HD = (1280, 720), (1920, 1080)


def written(image: Image.Image, text: str, share: float = 0.06, y: float = 0.88) -> Image.Image:
    """White with a black outline, in letters of this share of the long side."""
    image, size = image.copy(), round(share * max(image.size))
    face, at = ImageFont.load_default(size), (image.width / 2, y * image.height)
    ImageDraw.Draw(image).text(
        at, text, "white", face, "mm", stroke_width=max(1, size // 14), stroke_fill="black"
    )
    return image


def pan(size: tuple[int, int], count: int) -> Iterator[Image.Image]:
    cells = np.random.default_rng(0).integers(0, 256, (40, 200, 3), dtype=np.uint8)
    wide = Image.fromarray(cells).resize((size[0] + 1800, size[1]), Image.Resampling.BICUBIC)
    for left in (abs(6 * n % 3600 - 1800) for n in range(count)):
        yield written(wide.crop((left, 0, left + size[0], size[1])), CAPTION)


def footage(path: Path, seconds: float) -> tuple[list[Image.Image], int]:
    with av.open(path) as file:
        rate = round(float(file.streams.video[0].average_rate))
        return [f.to_image() for f in islice(file.decode(video=0), round(seconds * rate))], rate


def with_caption(path: Path) -> bytes:
    frames, rate = footage(path, 10)
    return encoded((written(frame, CAPTION) for frame in frames), rate=rate)


def repeated(size: tuple[int, int], packets: int, pictures_in_each: int = 1) -> bytes:
    """One blank key frame, again and again."""
    buffer = io.BytesIO()
    source = av.open(io.BytesIO(encoded([Image.new("RGB", size)])))
    key = bytes(next(source.demux()))
    key = key[4 + int.from_bytes(key[:4]) :]  # without the encoder's note
    with av.open(buffer, "w", "mp4") as file:
        track = file.add_stream_from_template(source.streams.video[0])
        for n in range(packets):
            packet = av.Packet(key * pictures_in_each)
            packet.stream, packet.pts, packet.dts = track, n, n
            packet.time_base = av.AVRational(1, RATE)
            file.mux(packet)
    return buffer.getvalue()


def false_index() -> bytes:
    data = bytearray(repeated((64, 64), 3))
    struct.pack_into(">II", data, data.rfind(b"stsz") + 8, 1, 10**8)
    struct.pack_into(">I", data, data.rfind(b"stsc") + 16, 10**8)
    struct.pack_into(">I", data, data.rfind(b"stts") + 12, 10**8)
    return bytes(data)


CLIPS: dict[str, Callable[[], bytes]] = {
    "2 s, 480 × 270": lambda: encoded(pan((480, 270), 60)),
    "10 s, 720p": lambda: encoded(pan(HD, 300)),
    "10 s, 720p, HEVC": lambda: encoded(pan(HD, 300), "libx265"),
    "10 s, 720p, VP9": lambda: encoded(pan(HD, 300), "libvpx-vp9"),
    "10 s, 720p, AV1": lambda: encoded(pan(HD, 300), "libsvtav1"),
    "10 s, 1080p": lambda: encoded(pan(FULL_HD, 300)),
    "10 s, 1080p, 60 frames a second": lambda: encoded(pan(FULL_HD, 600), rate=60),
    "30 s, 720p": lambda: encoded(pan(HD, 900)),
    "a new page in each frame": lambda: encoded(page(HD, 90, 24, n) for n in range(30)),
    "8K, 3 frames": lambda: encoded([captioned((7680, 4320), "RGB")] * 3),
    "8K, 150 frames": lambda: repeated((7680, 4320), 150),
    "3 hours, 324,000 frames": lambda: repeated((64, 64), 324_000),
    "an index that claims 100 million frames": false_index,
    "20,000 key frames in one packet": lambda: repeated(FULL_HD, 1, 20_000),
}


def build(name: str, video: Path | None, file: Path) -> None:
    file.write_bytes(with_caption(video) if video else CLIPS[name]())


def costs(videos: list[Path], folder: Path) -> bool:
    sources = dict.fromkeys(CLIPS) | {video.name: video for video in videos}
    with ProcessPoolExecutor(1) as other:  # so that its time is not counted
        for name, video in sources.items():
            if not (folder / name).exists():
                other.submit(build, name, video, folder / name).result()
    moderator, within = memetag.Moderator.load(device="cpu"), True
    moderator.moderate([draw_meme("warming up")])
    budgets: list[Budget] = []

    def noted(**options) -> Budget:
        budgets.append(Budget(**options))
        return budgets[-1]

    print("| Clip | kB | Estimate | CPU-seconds | MB held | Decision | Unexamined |")
    print("|---|---|---|---|---|---|---|")
    for name in sources:
        data, start = (folder / name).read_bytes(), cpu_seconds()
        budgets.clear()
        with patch.object(extraction, "Budget", noted):
            [verdict] = moderator.moderate([data])
        seconds = cpu_seconds() - start
        [reading] = (budget for budget in budgets if budget.seconds == READING_SECONDS)
        print(
            f"| {name} | {len(data) / 1e3:,.0f} | {reading.spent:.1f} | {seconds:.1f} "
            f"| {reading.memory / 1e6:,.0f} | {verdict.decision} "
            f"| {', '.join(verdict.unexamined)} |",
            flush=True,
        )
        within &= seconds <= MOST_CPU_SECONDS
    return within


def captions(videos: list[Path]) -> None:
    """The caption comes at a random time and height, in 2 seconds of each video."""
    moderator, rng = memetag.Moderator.load(device="cpu"), random.Random(0)
    counts: dict[tuple[str, float], Counter[str]] = defaultdict(Counter)
    for video in videos:
        frames, rate = footage(video, 2)
        for share in (0.03, 0.06):
            for how, before in {"appears": "", "replaces another": CAPTION}.items():
                write = partial(written, share=share, y=rng.uniform(0.1, 0.9))
                at = rng.randrange(len(frames) // 3, len(frames) - 3)
                shown = [
                    write(frame, OTHER if at <= n < at + 2 else before)
                    for n, frame in enumerate(frames)
                ]
                still = io.BytesIO()
                shown[at].save(still, "PNG")
                verdicts = moderator.moderate([encoded(shown, rate=rate), still.getvalue()])
                in_clip, in_still = (
                    fuzz.partial_ratio(OTHER, (v.text or "").lower().ljust(len(OTHER))) >= 85
                    for v in verdicts
                )
                counts[how, share].update(clips=1, read=in_clip, still=in_still)
    print("| For 2 frames, a caption | Letters | Clips | Read | Read as a still |")
    print("|---|---|---|---|---|")
    for (how, share), n in counts.items():
        print(f"| {how} | {share:.0%} | {n['clips']} | {n['read']} | {n['still']} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["costs", "captions"])
    parser.add_argument("footage", type=Path, nargs="?")
    parser.add_argument("--keep", type=Path, help="A folder that keeps the clips for the next run.")
    arguments = parser.parse_args()
    videos = sorted(arguments.footage.iterdir()) if arguments.footage else []
    if arguments.task == "captions":
        return captions(videos) if videos else parser.error("captions needs FOOTAGE")
    with TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        sys.exit(0 if costs(videos, folder) else 1)


if __name__ == "__main__":
    main()
