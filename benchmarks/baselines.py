"""The pipelines that memetag is compared with: RapidOCR, then fp32 open_clip in batches of 32.

They stop at the embeddings, and so do less than memetag does.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import av
import onnxruntime
import open_clip
import torch
from PIL import Image
from rapidocr import RapidOCR

from memetag.models.bundles.bundle import Bundle
from memetag.models.job import Stopwatch

SETTINGS = {
    "stock": {},
    "hand-tuned": {
        "Global.use_cls": False,
        "Det.limit_type": "max",
        "Det.limit_side_len": 512,
        "Rec.rec_batch_num": 1,
        "EngineConfig.onnxruntime.enable_cpu_mem_arena": True,
    },
}


def rapid_ocr(name: str, device: str = "cpu") -> RapidOCR:
    return RapidOCR(
        params={
            "Global.log_level": "error",
            "EngineConfig.onnxruntime.use_cuda": ocr_device(device) == "cuda",
            **SETTINGS[name],
        }
    )


def ocr_device(device: str) -> str:
    """RapidOCR reaches a card only through the onnxruntime-gpu package."""
    return device if "CUDAExecutionProvider" in onnxruntime.get_available_providers() else "cpu"


def clip_of(bundle: Bundle) -> str:
    return next(s.options["encoder"] for s in bundle.manifest.detectors if s.kind == "memetag")


def words(ocr: RapidOCR, image: Path | Image.Image) -> str:
    return "\n".join(ocr(image).txts or ())


def stills(file: Path) -> list[Path | Image.Image]:
    """The image, or two frames for each second of a clip."""
    if file.suffix != ".mp4":
        return [file]
    with av.open(file) as clip:
        step = round(clip.streams.video[0].average_rate / 2)
        return [frame.to_image() for frame in islice(clip.decode(video=0), 0, None, step)]


class Baseline:
    def __init__(self, name: str, encoder: str, device: str) -> None:
        architecture, _, weights = encoder.partition("/")
        self.watch = Stopwatch()
        self._ocr = rapid_ocr(name, device)
        self._device = device
        clip, _, self._preprocess = open_clip.create_model_and_transforms(architecture, weights)
        self._clip = clip.eval().to(device)
        self._tokenize = open_clip.get_tokenizer(architecture)

    @torch.inference_mode()
    def stream(self, files: Iterable[Path]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        files = iter(files)
        while taken := list(islice(files, 32)):
            with self.watch.stage("decode"):
                by_file = [stills(file) for file in taken]
                batch = list(chain(*by_file))
                images = (Image.open(x) if isinstance(x, Path) else x for x in batch)
                pixels = torch.stack([self._preprocess(image) for image in images])
            with self.watch.stage("ocr"):
                texts = [words(self._ocr, image) for image in batch]
            with self.watch.stage("encode_image"):
                image = self._clip.encode_image(pixels.to(self._device)).cpu()
            with self.watch.stage("encode_text"):
                text = self._clip.encode_text(self._tokenize(texts).to(self._device)).cpu()
            counts = [len(each) for each in by_file]
            yield from zip(image.split(counts), text.split(counts), strict=True)
