"""CLIP's vector for a picture, with most of the caption taken out, in 64 bytes.

`benchmarks/bank_projection.py` makes the projection. It fits one encoder, on any device and in any
precision. An embedding begins with its projection's name, and no other kind is compared with it.
"""

from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from memetag.models.bank.packing import packed, unpacked

ENCODER = "ViT-B-32-quickgelu/openai"
PROJECTION = Path(__file__).with_name("projection.safetensors")


def embed(vector: NDArray[np.floating]) -> str:
    """Of a unit vector from ENCODER."""
    weights = _weights()
    projected = (vector - weights["mean"]) @ weights["directions"]
    rounded = np.rint(127 * projected / np.abs(projected).max()).astype(np.int8)
    return packed(rounded.tobytes())


def similarity(first: str | None, second: str | None) -> float:
    """Their cosine. It is 0, as for unrelated pictures, unless both are from this projection."""
    a, b = _vector(first), _vector(second)
    if a is None or b is None:
        return 0
    return float(a @ b) / max(1, float(np.linalg.norm(a) * np.linalg.norm(b)))


def _vector(embedding: str | None) -> NDArray[np.float32] | None:
    values = unpacked(embedding)
    return np.frombuffer(values, np.int8).astype(np.float32) if values else None


@cache
def _weights() -> dict[str, NDArray[np.float32]]:
    return {name: values.astype(np.float32) for name, values in load_file(PROJECTION).items()}
