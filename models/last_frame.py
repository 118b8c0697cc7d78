"""The lines of an animation's last frame: a caption is read once, however its background moves."""

import cv2
import numpy as np

from memetag.models.decoding import Picture
from memetag.models.detection import Box
from memetag.models.lines import HEIGHT, Line, strip

Reading = tuple[Line, Picture]  # with the frame that it was read from


class LastFrame:
    def __init__(self) -> None:
        self.readings: list[Reading] = []

    def reading_of(self, box: Box, picture: Picture) -> Reading | None:
        """The line that stood there, if it still does."""
        for line, earlier in self.readings:
            old = line.box
            moved = max(abs(old.x - box.x), abs(old.y - box.y), abs(old.length - box.length) / 2)
            if moved < old.height / 5 and earlier.shape == picture.shape:
                same = _same_strokes(strip(earlier, old), strip(picture, old))
                return (line, earlier) if same else None
        return None


def _same_strokes(first: Picture, second: Picture) -> bool:
    """Whether the strongest edges in each, which are the letters', are edges in the other too."""
    a, b = (
        cv2.morphologyEx(strip, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)).max(axis=2)
        for strip in (first, second)
    )
    strong_a, strong_b = a > 0.7 * a.max(), b > 0.7 * b.max()
    changed = (strong_a & (b < a // 2)) | (strong_b & (a < b // 2))
    letter = np.ones(HEIGHT // 2)
    edges, lost = (np.convolve(x.sum(axis=0), letter) for x in (strong_a | strong_b, changed))
    return bool((lost <= 0.03 * edges + 1).all())
