"""RapidOCR's PP-OCR networks, wrapped to take RGB bytes and to return only what is needed."""

from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path
from typing import Self
from zlib import crc32

from memetag.models.ocr.first_reader import FirstReader
from memetag.models.runtime.device import Runtime, fingerprint
from memetag.models.runtime.network import Array, CpuNetwork, Network

_FILES = {
    "detector": "PP-OCRv6_det_small.onnx",
    "recogniser": "PP-OCRv6_rec_small.onnx",
    "classifier": "ch_ppocr_mobile_v2.0_cls_mobile.onnx",
}
_CONVERSION = 6  # raise it when conversion.py changes
_SURE_LOGIT = 19  # from here, the rare symbols have under 1% of the chance in 999 steps of 1,000


@dataclass(frozen=True, kw_only=True)
class OcrNetworks:
    detector: Network  # (height, width, 3) -> (1, height, width): the chance of text
    # (32 or 48, width, 3) -> (width / 8, 3): the likeliest symbol, its chance, and a space's
    recogniser: Network
    first_reader: Network  # the same for low strips, and on a CPU in less time
    classifier: Network  # (48, 192, 3) -> (2,): the chances of upright and upside down
    symbols: list[str]  # the first is CTC's blank
    fingerprint: str

    @classmethod
    @lru_cache(maxsize=1)
    def load(cls, runtime: Runtime) -> Self:
        name = fingerprint(distribution("rapidocr").version, _FILES, _CONVERSION)
        folder = runtime.converted(f"ocr-{name}", _convert)
        characters = (folder / "characters.txt").read_text(encoding="utf-8").split("\n")
        symbols = ["", *characters, " "]
        networks = {role: _network(folder, role, runtime) for role in _FILES}
        weights = (files(__package__) / "weights/first_reader.onnx").read_bytes()
        reader = networks["recogniser"]
        if not runtime.batched:
            reader = FirstReader(CpuNetwork(weights), reader, symbols)
        return cls(
            **networks,
            first_reader=reader,
            symbols=symbols,
            fingerprint=fingerprint(name, crc32(weights), runtime.device, runtime.batched),
        )


def _network(folder: Path, role: str, runtime: Runtime) -> Network:
    if not runtime.batched:
        fast = CpuNetwork(folder / f"{role}-cpu.onnx")
        return _ascii_first(fast, folder) if role == "recogniser" else fast
    from memetag.models.ocr.batched import batched_network

    return batched_network(folder / f"{role}.onnx", runtime)


def _ascii_first(body: Network, folder: Path) -> Network:
    """Weighing all 18,710 symbols is a seventh of the cost, and most steps are plainly ASCII."""
    common, every = (CpuNetwork(folder / f"symbols-{name}.onnx") for name in ("ascii", "all"))

    def steps(states: Array) -> Array:
        [found] = common([states])
        if (unsure := found[:, 3] < _SURE_LOGIT).any():
            [found[unsure]] = every([states[unsure]])
        return found[:, :3]

    return lambda inputs: [steps(states) for states in body(inputs)]


def _convert(folder: Path) -> None:
    from memetag.models.ocr.conversion import convert

    models = Path(str(distribution("rapidocr").locate_file("rapidocr/models")))
    for role, file in _FILES.items():
        convert(role, models / file, folder)
