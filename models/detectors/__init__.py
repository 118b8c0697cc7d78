"""Scores from features: one class for each kind of detector. Start at `detector.py`.

It may import `bundles`, `encoders` and `runtime`.
"""

from memetag.models.detectors import gate, memetag, onnx, text
from memetag.models.detectors.detector import Detector, Finding, load_detector

__all__ = ["Detector", "Finding", "gate", "load_detector", "memetag", "onnx", "text"]
