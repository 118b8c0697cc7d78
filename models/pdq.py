"""Meta's PDQ hash. Its own code needs a compiler and is far slower; the tests compare them."""

import cv2
import numpy as np

from memetag.models.assessment import Pdq
from memetag.models.decoding import Picture, resize

_CELLS, _FREQUENCIES = 64, 16
_LONGEST = 2048  # a longer side is shrunk first, to bound the memory; Meta's tools shrink too
_CENTRES = (np.arange(_CELLS) + 0.5) / _CELLS
_COSINES = np.cos(np.pi * np.outer(np.arange(1, _FREQUENCIES + 1), _CENTRES))


def pdq_of(picture: Picture) -> Pdq:
    if max(picture.shape) > _LONGEST:
        picture = resize(picture, min(_LONGEST, picture.shape[1]), min(_LONGEST, picture.shape[0]))
    luma = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY).astype(np.float32)
    height, width = luma.shape
    window = [-(-side // (2 * _CELLS)) for side in (width, height)]
    anchor = [(side - 1) // 2 for side in window]
    blurred = cv2.blur(cv2.blur(luma, window, anchor=anchor), window, anchor=anchor)
    cells = blurred[np.ix_((_CENTRES * height).astype(int), (_CENTRES * width).astype(int))]

    steps = sum(int((np.abs(np.diff(cells, axis=a)) * 100 // 255).sum()) for a in (0, 1))
    spectrum = (_COSINES @ cells @ _COSINES.T).ravel()
    bits = spectrum > np.median(spectrum)
    return Pdq(hash=np.packbits(bits[::-1]).tobytes().hex(), quality=min(100, steps // 90))
