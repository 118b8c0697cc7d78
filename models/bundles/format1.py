"""Reads a manifest of format 1.

Such a bundle is named by the hash of these models' JSON, so their fields and order never change.
"""

from typing import Any, Literal

from pydantic import PositiveInt

from memetag.models.assessment import Probability
from memetag.models.bundles.manifest import (
    MEME,
    Calibration,
    DetectorSpec,
    FileName,
    Frozen,
    Manifest,
    Score,
)


class _Part(Frozen):
    calibration: Calibration
    trained_on: dict[str, int]
    validation: dict[str, float]

    def upgraded(self, score: str, limits: dict[str, float], **spec: Any) -> DetectorSpec:
        return DetectorSpec(
            scores={
                score: Score(calibration=self.calibration, validation=self.validation, **limits)
            },
            options=self.model_dump(exclude={*_Part.model_fields, "threshold"}),
            trained_on=self.trained_on,
            **spec,
        )


class _Gate(_Part):
    kind: Literal["siamese", "cca"]
    encoder: str
    width: PositiveInt
    threshold: Probability
    memes_are: Literal["near", "far"]
    components: int = 0
    support_vectors: int = 0


class _MemeTag(_Part):
    encoder: str
    width: PositiveInt
    shared_width: PositiveInt
    tasks: dict[str, list[str]]
    tags: list[str]
    keywords_from: str


class _HateSpeech(_Part):
    base_model: str
    window: PositiveInt


class Format1(Frozen):
    format_version: Literal[1] = 1
    name: str
    gate: _Gate
    memetag: _MemeTag
    hate_speech: _HateSpeech | None
    review_threshold: Probability
    false_positive_rate: Probability
    checksums: dict[FileName, str] = {}

    def upgraded(self) -> Manifest:
        gate, memetag, text = self.gate, self.memetag, self.hate_speech
        review = {"threshold": self.review_threshold}
        detectors = [
            gate.upgraded(
                MEME,
                {"threshold": gate.threshold},
                name="gate",
                kind="gate",
                needs="words",
                files=["gate.safetensors"],
                about=f"A {gate.kind} gate on {gate.encoder}",
            ),
            memetag.upgraded(
                "harmful",
                review,
                name="memetag",
                kind="memetag",
                needs="meme",
                files=["memetag.safetensors"],
                labels_if={"target": ["harmful"]},
                about=f"MemeTAG on {memetag.encoder}; keywords from {memetag.keywords_from}",
            ),
        ]
        if text:
            detectors.append(
                text.upgraded(
                    "hate_speech",
                    review,
                    name="hate_speech",
                    kind="onnx_text",
                    needs="words",
                    files=["hate_speech.onnx", "hate_speech.tokenizer.json"],
                    about=f"{text.base_model}, fine-tuned",
                )
            )
        return Manifest(
            name=self.name, detectors=detectors, risk="highest", checksums=self.checksums
        )
