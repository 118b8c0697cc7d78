"""Prints the requirements of the images that have torch or, given `cpu`, of the CPU image."""

import re
import sys
import tomllib
from pathlib import Path

# These only train, convert models or run them on a card.
LEFT_OUT = {"onnx", "onnxscript", "open_clip_torch", "torch", "torchcodec", "transformers"}

pyproject = Path(__file__).parents[1] / "pyproject.toml"
project = tomllib.loads(pyproject.read_text(encoding="utf-8"))["project"]
extras = project["optional-dependencies"]
for requirement in [*project["dependencies"], *extras["msk"], *extras["schema-registry"]]:
    if sys.argv[1:] != ["cpu"] or re.split(r"[^\w.-]", requirement)[0] not in LEFT_OUT:
        print(requirement)
