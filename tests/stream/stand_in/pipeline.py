"""Models that load at once, and hang, crash or dawdle when an "image" tells them to."""

import os
import signal
import time
from pathlib import Path

from memetag.models.assessment import Assessment
from memetag.models.errors import BadPost
from memetag.models.features import Features, Frame
from memetag.models.job import Outcome
from memetag.models.policy import Policy
from memetag.models.verdict import Judge


class Pipeline:
    judge = Judge(model="stand-in", policy=Policy(review={"harmful": 0.5}, block={}))
    features_fingerprint = os.environ.get("STAND_IN_FEATURES", os.environ["MEMETAG_GROUP"])
    scores_fingerprint = os.environ["MEMETAG_GROUP"]

    @classmethod
    def load(cls, settings):
        return cls()

    def assess(self, jobs):
        if "STAND_IN_FAULT" in os.environ and Path(os.environ["STAND_IN_FAULT"]).exists():
            raise RuntimeError("the GPU has fallen off the bus")
        return [self._assess(job) for job in jobs]

    def _assess(self, job):
        text = job.content.overlay_text or job.content.image[:40].decode("ascii", "replace")
        match text.split():
            case ["corrupt", *_]:
                return BadPost("corrupt_image", "The image is corrupt.")
            case ["segfault", *_]:
                signal.raise_signal(signal.SIGSEGV)
            case ["raise", *_]:
                raise ValueError(text)
            case ["sleep", seconds, *_]:
                time.sleep(float(seconds))
            case ["await", file, *_]:
                while not Path(file).exists():
                    time.sleep(0.02)
        score = 0.9 if "harm" in text else 0.1
        return Outcome(
            features=Features(frames=(Frame(index=0, text=text, embeddings={}),)),
            assessment=Assessment(text=text, is_meme=True, scores={"harmful": score}, risk=score),
            encoded=job.features is None,
            seconds={},
        )
