"""Scores from the words alone, such as hate speech and threats, and the words' language."""

import math
import threading
from collections.abc import Mapping, Sequence

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from memetag.models.budget import Budget
from memetag.models.bundles.manifest import DetectorSpec, Frozen
from memetag.models.detectors.detector import Detector, Finding, summarised
from memetag.models.encoders.language import Languages
from memetag.models.encoders.spelling import is_english
from memetag.models.encoders.text_model import TextModel, TextModelSpec
from memetag.models.features import Frame
from memetag.models.runtime.device import Runtime

UNSUPPORTED_LANGUAGE = "unsupported_language"

# Each passage is one more chance of a false alarm, so the logit falls with the log of their count.
_PENALTY = 0.8
_QUOTED_WITHIN = 1.5  # a sentence is the evidence if its logit is this near to the highest
_LONG_BLOCK = 60  # letters: enough to tell the language of one block among others
_SECONDS_FOR_EACH_LETTER = 1.5e-5


class TextDetector(Detector):
    """A linear layer on the text model's vectors. The worst window or sentence decides."""

    kind = "text"

    class Options(Frozen):
        text_model: TextModelSpec
        languages: list[str]  # those that it was checked on

    def __init__(self, spec: DetectorSpec, files: Mapping[str, bytes], runtime: Runtime) -> None:
        super().__init__(spec, files, runtime)
        options = self.Options.model_validate(spec.options)
        # It loads the word lists, while the first picture is being read.
        threading.Thread(target=is_english, args=[""]).start()
        self._languages, self._checked = Languages(runtime), frozenset(options.languages)
        self._model = TextModel.load(options.text_model, files, runtime)
        self._head = safetensors.numpy.load(files[spec.files[0]])
        self.encoders = [self._model.windows, self._model.sentences]

    def detect(self, frames: Sequence[Frame], budget: Budget) -> list[Finding]:
        found = {text: self._finding(f, budget) for text, f in {f.text: f for f in frames}.items()}
        return [found[frame.text] for frame in frames]

    def summary(self, frame: Frame) -> NDArray[np.float32]:
        return summarised([frame.vectors[self._model.windows.fingerprint]])

    def _finding(self, frame: Frame, budget: Budget) -> Finding:
        windows, sentences = (frame.vectors[encoder.fingerprint] for encoder in self.encoders)
        rows = np.array([*windows, *sentences], np.float32)
        logits = rows @ self._head["weight"].T + self._head["bias"]  # (passages, scores)
        penalties = [math.log(len(windows))] * len(windows) + [math.log(len(rows))] * len(sentences)
        margins = (logits - _PENALTY * np.array(penalties)[:, None]).max(axis=0)
        by_score = dict(zip(self.spec.scores, margins.tolist(), strict=True))
        if not budget.afford(len(frame.text) * _SECONDS_FOR_EACH_LETTER, "text"):
            return Finding(by_score)

        passages = self._model.passages.windows(frame.text)[: len(windows)]
        passages += self._model.passages.sentences(frame.text) if len(sentences) else []
        logits[len(windows) :] += _QUOTED_WITHIN
        quoted = [passages[row].text for row in logits.argmax(axis=0)]
        return Finding(
            by_score,
            evidence=dict(zip(self.spec.scores, quoted, strict=True)),
            language=self._language(frame.text, budget),
        )

    def _language(self, text: str, budget: Budget) -> str | None:
        """A long block counts by itself, or a known language beside it would hide it."""
        blocks = [block for block in text.split("\n\n") if _LONG_BLOCK <= len(block) < len(text)]
        whole, *others = (self._languages.of(each, self._checked) for each in [text, *blocks])
        if {whole, *others} - {None, *self._checked}:
            budget.unexamined.add(UNSUPPORTED_LANGUAGE)
        return whole
