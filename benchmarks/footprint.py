"""How long a warm `scan` of one meme takes, and the memory of a worker that has nothing to do.

python benchmarks/footprint.py FOLDER_OF_MEMES
"""

import json
import os
import sys
import time
from itertools import islice
from pathlib import Path
from statistics import median

from contenders import command_seconds
from kafka_rig import Rig, Worker, json_post

from memetag.local import stack
from memetag.models.images.files import find_images
from memetag.models.settings import CacheSettings

_SCANNED, _POSTED = 9, 30


def scans(files: list[Path]) -> dict[str, float]:
    """One command for each file, from the start of Python to its end."""
    command_seconds("scan", files[0])
    before = sum(os.times()[2:4])
    seconds = [command_seconds("scan", file) for file in files]
    cpu = (sum(os.times()[2:4]) - before) / len(files)
    found = {"median": median(seconds), "slowest": max(seconds), "mean_cpu": cpu}
    return {name: round(value, 2) for name, value in found.items()}


def megabytes(worker: Worker) -> dict[str, list[int]]:
    """Of each of its processes. The sum of RSS counts shared pages twice, and that of PSS once."""
    time.sleep(2)
    each = [process.memory_full_info() for process in worker.family()]
    return {kind: [getattr(info, kind) // 10**6 for info in each] for kind in ("rss", "pss")}


def main() -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    files = list(islice(find_images([Path(sys.argv[1])]), _POSTED))
    print("scan, seconds:", json.dumps(scans(files[:_SCANNED])))
    with stack.running(CacheSettings().cache_dir) as servers, Rig(servers) as rig:
        worker = rig.worker().ready()
        idle = {"just started": megabytes(worker)}
        for number, file in enumerate(files):
            rig.post(str(number), json_post(file.read_bytes()))
        rig.wait(*map(str, range(len(files))))
        idle[f"after {len(files)} memes"] = megabytes(worker)
    for when, kinds in idle.items():
        sums = (f"{kind.upper()} {sum(each)} {each}" for kind, each in kinds.items())
        print(f"idle worker {when}, MB:", ", ".join(sums))


if __name__ == "__main__":
    main()
