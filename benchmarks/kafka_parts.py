"""Whether four images in one post are judged as fast as four posts, when new and as reposts.

    python benchmarks/kafka_parts.py FOLDER [--images 200] [--reposts 20000]

Both kinds of post are JSON, with their images as base64. It exits with 1 if the posts of four are
slower by over a tenth.
"""

import argparse
import base64
import sys
from itertools import islice
from pathlib import Path

from kafka_rig import json_post
from kafka_speed import measure, reposts

from memetag.local import stack
from memetag.models.images.files import find_images
from memetag.models.settings import CacheSettings

PARTS = 4


def posts_of(images: list[bytes], parts: int) -> list[bytes]:
    listed = [{"image_base64": base64.b64encode(image).decode()} for image in images]
    if parts == 1:
        return [json_post(**image) for image in listed]
    return [json_post(images=listed[at : at + parts]) for at in range(0, len(listed), parts)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="Images, or folders of them.")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--reposts", type=int, default=20_000, help="Counted in images.")
    given = parser.parse_args()
    images = [file.read_bytes() for file in islice(find_images(given.paths), given.images)]
    del images[len(images) - len(images) % PARTS :]
    print("| Images in a post | New, images/s | CPU ms each | Reposts, images/s | CPU µs each |")
    print("|---|---|---|---|---|")
    rates = []
    with stack.running(CacheSettings().cache_dir) as servers:
        for parts in (1, PARTS):
            posts = posts_of(images, parts)
            new, again = measure(servers, posts), reposts(servers, posts, given.reposts // parts)
            rates.append((new.images_per_s * parts, again.worker_per_s * parts))
            print(
                f"| {parts} | {rates[-1][0]:.1f} | {new.cpu_ms_per_post / parts:.0f} "
                f"| {rates[-1][1]:,} | {again.worker_cpu_us / parts:.0f} |",
                flush=True,
            )
    sys.exit(any(together < 0.9 * apart for apart, together in zip(*rates, strict=True)))


if __name__ == "__main__":
    main()
