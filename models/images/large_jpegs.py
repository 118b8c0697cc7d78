"""Large JPEGs, decoded and shrunk on the card in batches across posts."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.nn import functional

from memetag.models.images.decoding import JpegDecoder, Picture
from memetag.models.runtime.batcher import Batcher
from memetag.models.runtime.gpu.cuda import CAPTURE_LOCK

log = logging.getLogger(__name__)

_BATCH = 8


@cache
def decoder_on(device: str) -> JpegDecoder:
    def decode(jpegs: list[tuple[bytes, int]]) -> list[Picture | None]:
        try:
            if decode_jpeg := _torchcodec():
                with CAPTURE_LOCK:
                    planes = decode_jpeg([data for data, _ in jpegs], device=device)
                    return [_shrunk(x, by) for x, (_, by) in zip(planes, jpegs, strict=True)]
        except RuntimeError as error:  # a damaged file, or no memory: Pillow has the last word
            log.info("Decoding %d JPEGs on the CPU instead: %s", len(jpegs), error)
        return [None] * len(jpegs)

    batcher = Batcher(decode, lambda _: None, _BATCH)
    return lambda data, factor: batcher([(data, factor)])[0]


@cache
def _torchcodec() -> Callable[..., Any] | None:
    """Its wheel is built for one version of CUDA, which may not be torch's."""
    try:
        from torchcodec.decoders import decode_jpeg  # type: ignore[attr-defined]
    except (ImportError, OSError, RuntimeError) as error:
        log.warning("Large JPEGs are decoded on the CPU, since torchcodec fails: %s", error)
        return None
    return decode_jpeg


def _shrunk(planes: torch.Tensor, factor: int) -> Picture:
    small = functional.avg_pool2d(planes.float(), factor, ceil_mode=True)
    return small.round().byte().permute(1, 2, 0).contiguous().cpu().numpy()
