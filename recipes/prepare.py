"""Writes the files that the default bundle is trained on: python recipes/prepare.py DATA OUT"""

import sys
from pathlib import Path

import corpora
import images
import mixes
from teacher import Teacher

if __name__ == "__main__":
    data, out = (Path(name).resolve() for name in sys.argv[1:])
    out.mkdir(parents=True, exist_ok=True)
    sets = corpora.load(data)
    second = mixes.second(sets)
    corpora.write(out / "first.jsonl", mixes.first(sets))
    corpora.write(out / "second.jsonl", second)
    if not (out / "texts.jsonl").exists():
        teacher = Teacher(second, out / "teacher.safetensors")
        corpora.write(out / "texts.jsonl", teacher.taught(mixes.last(sets, second)))
    real = images.real(data)
    corpora.write(out / "real.jsonl", real)
    studio = images.Studio(data, out, [row for row in real if not row["meme"]])
    corpora.write(out / "drawn.jsonl", images.drawn(studio, sets))
