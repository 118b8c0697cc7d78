"""Models that load at once, and hang, crash or dawdle when an "image" or a bundle tells them to.

An image is WORDS or WORDS|PICTURE|ANYTHING: those with one PICTURE have one PDQ hash.
WORDS that begin with "heavy MEGABYTES" make a heavy post, whose further words are then obeyed.
A caption is obeyed too, and is harmful if it has "harm" or "two halves".
A bundle has one score. Its file holds the value that everything gets, or else how the bundle fails.
"""

import hashlib
import multiprocessing
import os
import signal
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

from memetag.models.assessment import Assessment, Pdq
from memetag.models.budget import Heavy
from memetag.models.bundles.bundle import Bundle
from memetag.models.bundles.manifest import DetectorSpec, Score
from memetag.models.bundles.registry import chosen_bundle
from memetag.models.captions import Caption
from memetag.models.errors import BadPost
from memetag.models.features import Features, Frame
from memetag.models.job import Outcome
from memetag.models.judge import Judge

ORDERS = "orders.txt"
_kept = []


def bundle(orders="", *, name=None, score="harmful", needs="words"):
    scores = {score: Score(threshold=0.5)}
    spec = DetectorSpec(name="stand_in", kind="-", needs=needs, scores=scores, files=[ORDERS])
    return Bundle.of(name or uuid.uuid4().hex[:8], [spec], {ORDERS: orders.encode()})


class Pipeline:
    def __init__(self, bundle, settings):
        processes = settings.processes or 1
        self.runtime = SimpleNamespace(threads=2, processes=processes, batched=False, device="cpu")
        self.bundle = bundle
        self.judge = Judge.of(bundle, settings)
        self.features_fingerprint = os.environ.get("STAND_IN_FEATURES", settings.group)
        self.scores_fingerprint = f"{settings.group}-{bundle.name}"
        self.orders = bundle.files[ORDERS].decode()
        if self.orders.startswith("on-load "):
            _obey(self.orders.removeprefix("on-load "))

    @classmethod
    def load(cls, settings, shared):
        chosen = settings.registry or settings.model
        return cls(chosen_bundle(settings) if chosen else bundle(name="stand-in"), settings)

    def assess(self, jobs):
        if "STAND_IN_FAULT" in os.environ and Path(os.environ["STAND_IN_FAULT"]).exists():
            raise RuntimeError("the GPU has fallen off the bus")
        return [self._assess(job) for job in jobs]

    def _assess(self, job):
        if isinstance(job.content, Caption):
            return self._assess_caption(job)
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
        (detector,) = self.bundle.manifest.detectors
        score = float(self.orders) if self.orders[:2] == "0." else 0.9 if "harm" in text else 0.1
        scores = dict.fromkeys(detector.scores, score)
        scored = {"is_meme": True, "scores": scores}
        if text.startswith("gated"):
            scored = {"is_meme": False, "gated_out": scores}
        elif not text and detector.needs != "picture":
            scored = {}
        pdq = Pdq(hash=hashlib.sha256(picture).hexdigest(), quality=100)
        return Outcome(
            features=Features(frames=(Frame(index=0, text=text),), pdq=pdq),
            assessment=Assessment(text=text, pdq=pdq, **scored),
            encoded=job.features is None,
            seconds={},
        )

    def _assess_caption(self, job):
        _obey(text := job.content.text)
        (detector,) = self.bundle.manifest.detectors
        score = 0.8 if "harm" in text or "two halves" in text else 0.05
        scores, evidence = (dict.fromkeys(detector.scores, value) for value in (score, text))
        return Outcome(
            features=Features(frames=(Frame(index=0, text=text),)),
            assessment=Assessment(text=text, scores=scores, evidence=evidence),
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
        case ["starve", seconds, *_]:  # a tenth of a core, as on a busy machine
            end = time.monotonic() + float(seconds)
            while time.monotonic() < end:
                if time.monotonic() % 0.5 > 0.05:
                    time.sleep(0.01)
        case ["alone", folder, *_]:  # raises if two posts do this at once
            Path(folder).mkdir()
            time.sleep(0.45)
            Path(folder).rmdir()
        case ["sign", folder, *_]:
            Path(folder, str(os.getpid())).touch()
            time.sleep(0.2)
        case ["await", file, *_]:
            while not Path(file).exists():
                time.sleep(0.02)
