"""Models that load at once, and hang, crash or dawdle when an "image" or a bundle tells them to.

An image is WORDS or WORDS|PICTURE|ANYTHING: those with one PICTURE have one PDQ hash.
WORDS that begin with "heavy MEGABYTES" make a heavy post, whose further words are then obeyed.
A bundle's gate file holds the score that it gives to everything, or else how it fails.
"""

import hashlib
import multiprocessing
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

from memetag.models.assessment import Assessment, Pdq
from memetag.models.budget import Heavy
from memetag.models.bundles.registry import chosen_bundle
from memetag.models.errors import BadPost
from memetag.models.features import Features, Frame
from memetag.models.job import Outcome
from memetag.models.policy import Policy
from memetag.models.verdict import Judge

_kept = []

THRESHOLDS = {"harmful": 0.5, "hate_speech": 0.5}


class Pipeline:
    runtime = SimpleNamespace(threads=2, batched=False, device="cpu")
    features_fingerprint = os.environ.get("STAND_IN_FEATURES", os.environ["MEMETAG_GROUP"])

    def __init__(self, name, orders, settings):
        self.judge = Judge(
            model=name, policy=Policy.of(settings, THRESHOLDS), with_text=settings.verdict_text
        )
        self.scores_fingerprint = f"{os.environ['MEMETAG_GROUP']}-{name}"
        self.orders = orders

    @classmethod
    def load(cls, settings):
        if not settings.registry:
            return cls("stand-in", "", settings)
        bundle = chosen_bundle(settings)
        orders = bundle.files["gate.safetensors"].decode()
        if orders.startswith("on-load "):
            _obey(orders.removeprefix("on-load "))
        return cls(bundle.name, orders, settings)

    def assess(self, jobs):
        if "STAND_IN_FAULT" in os.environ and Path(os.environ["STAND_IN_FAULT"]).exists():
            raise RuntimeError("the GPU has fallen off the bus")
        return [self._assess(job) for job in jobs]

    def _assess(self, job):
        image = job.content.image
        words, picture, *_ = *image.split(b"|", 2), image
        text = job.content.overlay_text or words[:40].decode("ascii", "replace")
        if text.startswith("corrupt"):
            return BadPost("corrupt_image", "The image is corrupt.")
        if text.startswith("heavy "):
            _, megabytes, text = (job.content.overlay_text or words.decode()).split(" ", 2)
            if job.lane == "light":
                return Heavy(int(megabytes) * 2**20)
        _obey(text)
        if self.orders.startswith("on-features ") and job.features:
            _obey(self.orders.removeprefix("on-features "))
        score = float(self.orders) if self.orders[:2] == "0." else 0.9 if "harm" in text else 0.1
        pdq = Pdq(hash=hashlib.sha256(picture).hexdigest(), quality=100)
        scored = {"is_meme": True, "scores": {"harmful": score}}
        if text.startswith("gated"):
            scored = {"is_meme": False, "gated_out": {"harmful": score}}
        return Outcome(
            features=Features(frames=(Frame(index=0, text=text),), pdq=pdq),
            assessment=Assessment(text=text, pdq=pdq, **scored),
            encoded=job.features is None,
            seconds={},
        )


def _obey(text):
    match text.split():
        case ["segfault", *_]:
            signal.raise_signal(signal.SIGSEGV)
        case ["raise", *_]:
            raise ValueError(text)
        case ["download", *_]:
            _kept.append(multiprocessing.RLock())  # as a progress bar does
        case ["sleep", seconds, *_]:
            time.sleep(float(seconds))
        case ["alone", folder, *_]:  # raises if two posts do this at once
            Path(folder).mkdir()
            time.sleep(0.45)
            Path(folder).rmdir()
        case ["await", file, *_]:
            while not Path(file).exists():
                time.sleep(0.02)
