"""Tesseract, which reads the scripts that PP-OCR lacks, and its language data."""

import asyncio
import logging
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import tesserocr

from memetag.models.errors import SetupError
from memetag.models.runtime.device import Runtime, fingerprint
from memetag.models.runtime.network import Array

# It holds tessdata_fast 4.1.0. Only those files are used, and they suit every platform.
_CHANNEL, _PACKAGE = "conda-forge", "linux-64/tesseract-5.5.3-h7618cdf_0.conda"
_SHA256 = "62ccb114986026a75329b3060f1a77327a699644c8fb5aed322c14fd949b5273"
# It writes marks of direction, the micro sign for mu, and Thai's sara am in two parts.
_RESPELLED = {"\u200e": "", "\u200f": "", "\u00b5": "\u03bc", "\u0e4d\u0e32": "\u0e33"}
_RESPELLED |= dict.fromkeys(map(chr, range(0x64B, 0x653)), "")  # specks pass for Arabic vowels
_MOST_IDLE = 16  # engines. The one that has been idle longest is freed.

log = logging.getLogger(__name__)


class Tesseract:
    """Safe to call from several threads: each call borrows an engine that no other is using."""

    def __init__(self, runtime: Runtime, languages: Iterable[str]) -> None:
        files = sorted({f"{name}.traineddata" for name in languages})
        name = fingerprint(_SHA256, files)
        self._folder = runtime.converted(f"tessdata-{name}", partial(_fetch, files))
        self._idle: deque[tuple[str, tesserocr.PyTessBaseAPI]] = deque(maxlen=_MOST_IDLE)
        self._lock = threading.Lock()
        self.fingerprint = fingerprint(name, tesserocr.tesseract_version().split()[1])

    def read(self, ink: Array, language: str) -> tuple[str, float]:
        """One line of black on white, in logical order, and the mean confidence in it."""
        engine = self._engine(language)
        height, width = ink.shape
        engine.SetImageBytes(ink.tobytes(), width, height, 1, width)
        text = " ".join(engine.GetUTF8Text().split())
        for written, usual in _RESPELLED.items():
            text = text.replace(written, usual)
        words = engine.MapWordConfidences() if text else []
        engine.Clear()
        with self._lock:
            self._idle.appendleft((language, engine))
        letters = sum(len(word) for word, _ in words)
        return text, sum(len(word) * percent for word, percent in words) / max(1, 100 * letters)

    def _engine(self, language: str) -> tesserocr.PyTessBaseAPI:
        with self._lock:
            if idle := next((pair for pair in self._idle if pair[0] == language), None):
                self._idle.remove(idle)
                return idle[1]
        return tesserocr.PyTessBaseAPI(
            str(self._folder),
            language,
            psm=tesserocr.PSM.RAW_LINE,
            oem=tesserocr.OEM.LSTM_ONLY,
            variables={"invert_threshold": "0", "user_defined_dpi": "300"},
        )


def _fetch(files: list[str], folder: Path) -> None:
    from rattler import Channel, Client
    from rattler.package_streaming import download_and_extract

    url = f"{Channel(_CHANNEL).base_url}{_PACKAGE}"
    log.info("Downloading Tesseract's language data from conda-forge (180 MB) into %s", folder)
    with tempfile.TemporaryDirectory(dir=folder) as work, ThreadPoolExecutor(1) as thread:
        download = download_and_extract(Client(), url, Path(work), bytes.fromhex(_SHA256))
        try:  # on another thread, because this one may be running an event loop
            digest, _ = thread.submit(asyncio.run, download).result()
        except Exception as error:  # rattler's errors share no other base
            cause = " ".join(str(error).split())[:300]
            raise SetupError(
                f"Could not download Tesseract's language data from conda-forge ({cause}): check "
                "the network, or copy --cache-dir from a machine where memetag has run."
            ) from error
        if digest.hex() != _SHA256:
            raise SetupError(f"{url} has the wrong checksum: check your proxy or mirror.")
        for file in files:
            shutil.copyfile(Path(work, "share/tessdata", file), folder / file)
