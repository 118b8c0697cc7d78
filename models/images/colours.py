"""A frame in the colours of its gamma or profile, where those can show a different picture.

A gamma of 0.02 turns all but the lightest pixels black, and a picture drawn in those appears. The
profiles of cameras and screens only tint a picture, and are not applied.
"""

import io
import struct
from collections.abc import Callable
from functools import lru_cache, partial

import cv2
import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from memetag.models.budget import Budget

Recolouring = Callable[[Image.Image], Image.Image]  # of a frame or a band of it, to RGB or RGBA

_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
_SRGB_POINTS = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)  # x, y of white, red, green, blue
_SRGB_GAMMA = 0.45455
_LARGEST_REMEMBERED = 2**16
_SECONDS_FOR_A_CHANGE = 0.1  # of profile, from one frame to the next
# A usual profile moves no grey further than this, and scales no contrast outside these factors.
_USUAL_SHIFT, _USUAL_GAINS = 24, (0.5, 3)
_STEP, _NEAR_BLACK = 8, 24
_LATTICE_STEPS = (2, 3, 4)
_DIM = 192
_LEVELS = Image.frombytes("L", (256, 1), bytes(range(256)))


class FrameColours:
    """The recolourings of one image. They are slow to build, and most frames share them."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._stated: list[object] = []
        self._found: list[Recolouring] = []

    def of(self, frame: Image.Image) -> list[Recolouring]:
        colours = [frame.info.get(name) for name in ("icc_profile", "gamma", "chromaticity")]
        if not any(colours):
            return []
        if (stated := [frame.mode == "CMYK", *colours]) != self._stated:
            if self._stated and not self._budget.afford(_SECONDS_FOR_A_CHANGE, "frames"):
                return []
            self._stated, self._found = stated, recolourings(frame)
        return self._found


def recolourings(frame: Image.Image) -> list[Recolouring]:
    """By the profile and by a PNG's gamma, since viewers differ on when one overrules the other."""
    gamma, points = frame.info.get("gamma"), frame.info.get("chromaticity")
    profile, found = frame.info.get("icc_profile"), []
    if isinstance(profile, bytes) and (frame.mode == "CMYK") == (profile[16:20] == b"CMYK"):
        found.append((_remembered if len(profile) <= _LARGEST_REMEMBERED else _unusual)(profile))
    if gamma or points:
        found.append(_of_gamma(gamma or _SRGB_GAMMA, points or _SRGB_POINTS))
    return [partial(_recoloured, transform) for transform in found if transform]


def as_the_eye_sees(picture: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A hidden picture often has one pixel in each small square, so it is dotted and dim.

    The eye blends the dots and adapts to the dark, and the OCR does neither.
    """
    grey = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)

    def roughness(step: int) -> float:
        """Blurring alone divides it by `step` at most. It falls further if dots cancel out."""
        blurred = cv2.blur(grey, (step, step))
        neighbours = blurred[:-1, 1:], blurred[1:, :-1]
        return step * sum(cv2.norm(blurred[1:, 1:], other, cv2.NORM_L1) for other in neighbours)

    least, step = min((roughness(step), step) for step in _LATTICE_STEPS)
    if 2 * least < roughness(1):
        picture = np.asarray(cv2.blur(picture, (step, step)))
    if 0 < (brightest := int(picture.max())) < _DIM:
        picture = np.asarray(cv2.convertScaleAbs(picture, alpha=255 / brightest))
    return picture


@lru_cache(maxsize=32)
def _of_gamma(gamma: float, points: tuple[float, ...]) -> ImageCms.ImageCmsTransform | None:
    white, *primaries = ((x, y, 1.0) for x, y in zip(points[::2], points[1::2], strict=True))
    try:
        profile = imagecodecs.cms_profile(
            "rgb", whitepoint=white, primaries=sum(primaries, ()), gamma=min(1 / gamma, 30_000)
        )
    except imagecodecs.CmsError:  # points that span no colours
        return _of_gamma(gamma, _SRGB_POINTS) if points != _SRGB_POINTS else None
    return _unusual(profile)


def _unusual(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """The transform to sRGB. None for a usual profile, and for one that no viewer can apply."""
    if not (mode := _MODES.get(profile[16:20])):
        return None
    # Threads share the transform. By default its curves are resampled, which loses a steep one.
    exact = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.CLUT_PRE_LINEARIZATION
    flags = ImageCms.Flags.NOCACHE | exact
    try:
        source, screen = (
            ImageCms.getOpenProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
        )
        transform = ImageCms.buildTransform(source, screen, mode, "RGB", flags=flags)
    except ImageCms.PyCMSError:
        return None
    return transform if mode == "CMYK" or _has_table(profile) or not _tints(transform) else None


_remembered = lru_cache(maxsize=32)(_unusual)


def _has_table(profile: bytes) -> bool:
    """A look-up table can single out any one colour, so no sample of colours tells what it does."""
    tags = profile[132:][: 12 * int.from_bytes(profile[128:132])]
    return any(name in (b"A2B", b"D2B") for (name,) in struct.iter_unpack("3s9x", tags))


def _tints(transform: ImageCms.ImageCmsTransform) -> bool:
    """Whether greys stay about as they are, and so does a small step from each to a colour."""
    levels = np.arange(256)
    steps = _STEP * np.array([[0, 0, 0], [1, 1, 1], [1, 0, 0], [0, 1, 0], [0, 0, 1]])
    probe = Image.fromarray((levels[:, None] + steps[:, None]).clip(0, 255).astype(np.uint8))
    shown = np.asarray(_recoloured(transform, probe)).astype(int)  # (steps, levels, RGB)
    greys, stepped = shown[0], shown[1 : 2 if transform.input_mode == "L" else None]
    gains = np.abs(stepped - greys).max(axis=2)[:, :-_STEP] / _STEP
    least, most = _USUAL_GAINS
    return bool(
        np.abs(greys - levels[:, None]).max() <= _USUAL_SHIFT
        and np.abs(np.diff(greys, axis=0)).max() <= most
        and gains.max() <= most
        and gains[:, _NEAR_BLACK:].min() >= least
    )


def _recoloured(transform: ImageCms.ImageCmsTransform, band: Image.Image) -> Image.Image:
    alpha = None
    if band.mode.startswith("I;16"):
        values = np.asarray(band)
        if "transparency" in band.info:
            alpha = Image.fromarray(values != band.info["transparency"])
        band = Image.fromarray((values >> 8).astype(np.uint8))
    elif band.has_transparency_data:
        band = band.convert("RGBA")
        alpha = band.getchannel("A")
    shown = band.convert(transform.input_mode)
    if shown.mode == "L":  # each level once, since this transform is slow
        shown.putpalette(transform.apply(_LEVELS).tobytes())
        shown = shown.convert("RGB")
    else:
        shown = transform.apply(shown)
    if alpha:
        shown.putalpha(alpha)
    return shown
