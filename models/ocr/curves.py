"""Text on an arc, a ring or a wave.

The detector marks a curved line roughly, or in parts. So the band around a guess at the curve is
straightened and searched again, and each line in it is then read along its own middle.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations, islice
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from memetag.models.images.decoding import Picture, detection_scale
from memetag.models.ocr.detection import margin
from memetag.models.ocr.english import is_mostly_english
from memetag.models.ocr.lines import Box, Line, Read, weight

Path = NDArray[np.complex128]  # points x + yj in the picture, one pixel apart
Search = Callable[[Picture], list[Box]]  # at the picture's own scale

_MOST_CURVES = 4  # that are followed in one picture
_MOST_LINES = 20  # the longest, among which they are looked for
_LONGEST = 8000  # pixels of a path
_BAND = (32, 72)  # the least and the most to each side of a guess, in the detector's pixels
_JOINED, _NEAR = 40, 8  # from one part to the next, and to a circle, in the same pixels
_CLOSER, _CLOSE_SIDE = 2, 960  # of a closer search: its scale, and the most pixels on a side
_THINNEST = 7  # pixels
_A_FEW_WORDS = 9  # letters; a half circle whose inside the detector fills is judged to hold 10
_READ = 0.85  # the confidence that a curved line needs
_WELL_READ = 0.97


@dataclass(frozen=True, kw_only=True)
class Curve(Box):
    """Its place and its angle are those of its middle."""

    path: Path = field(compare=False, repr=False)

    @classmethod
    def along(cls, path: Path, height: float, score: float) -> Self:
        middle, chord = path[len(path) // 2], path[len(path) * 3 // 4] - path[len(path) // 4]
        x, y, angle = float(middle.real), float(middle.imag), float(np.angle(chord))
        return cls(x=x, y=y, length=len(path), height=height, angle=angle, score=score, path=path)

    @property
    def reach(self) -> tuple[float, float]:
        away = self.path - complex(self.x, self.y)
        return abs(away.real).max() + self.height / 2, abs(away.imag).max() + self.height / 2

    def turned_over(self) -> Self:
        return replace(self, angle=self.angle + math.pi, path=self.path[::-1])

    def cut_from(self, picture: Picture) -> Picture:
        return _sampled(picture, _band(self.path, self.height / 2)[:: -1 if self.mirrored else 1])


def with_curves(
    picture: Picture, lines: list[Line], search: Search, read: Read
) -> tuple[list[Line], bool]:
    """The lines, with curved ones read along their curve, and whether one stayed unread."""
    scale = detection_scale(picture.shape[1], picture.shape[0])
    unread = False
    for seeds in islice(_suspects(lines, scale), _MOST_CURVES):
        if not all(seed in lines for seed in seeds):
            continue
        attempts = _attempts(picture, seeds, scale, search, read)
        best = max((_merged(lines, seeds, found) for found in attempts), key=_merit)
        if _is_lost(seeds, weight(best) - weight(lines)):
            rows = _both_ways(_rows_within(picture, seeds, scale, search), read)
            best = max(best, _merged(lines, seeds, rows), key=_merit)
        gain = weight(best) - weight(lines)
        unread |= _is_lost(seeds, gain)
        # The parts of a curve may each have read the letter where they meet.
        joined = len(best) < len(lines) and gain > -2 and not {*best} <= {*lines}
        lines = best if gain > 1 or joined else lines
    return lines, unread


def _merit(lines: list[Line]) -> float:
    return weight(lines) - 2 * len(lines)


def _is_lost(seeds: list[Line], gain: float) -> bool:
    """A fragment of a long curve is no reading of it."""
    expected = sum(_fewest_letters(seed.box) for seed in seeds)
    return expected >= _A_FEW_WORDS and weight(seeds) + max(0, gain) < expected / 2


def _suspects(lines: list[Line], scale: float) -> Iterator[list[Line]]:
    """Bent lines with the parts that continue them, and then pairs that lie on one circle."""
    long = [line for line in lines if line.box.core.size and line.box.length * scale > 48]
    long = sorted(long, key=lambda line: -line.box.length)[:_MOST_LINES]
    bent = [line for line in long if _is_bent(line, scale)]
    tilted = [line for line in long if line in bent or abs(math.sin(line.box.angle)) > 0.1]
    for line in bent:
        yield [x for x in tilted if x is line or _distance(x.box, line.box) * scale < _JOINED]
    for a, b in combinations([line for line in tilted if line not in bent], 2):
        if _share_a_circle(a.box, b.box):
            yield [a, b]


def _is_bent(line: Line, scale: float) -> bool:
    box = line.box
    if box.height * scale < 24:
        return False
    fill = cv2.contourArea(box.core) / max(1, math.prod(cv2.minAreaRect(box.core)[1]))
    sure = line.confidence > _WELL_READ or (line.confidence > 0.9 and is_mostly_english(line.text))
    if fill > (0.7 if sure else 0.85):
        return False
    middle, thickness = _middle([_points(box.core) / np.exp(1j * box.angle)], box.height / 4)
    # The detector may also fill the inside of an arc.
    stout = box.height * scale > 56 and 1.5 < box.length / box.height < 6
    filled = stout and (len(line.text) < 3 or line.confidence < 0.7)
    return filled or float(np.ptp(middle.imag)) > (0.8 if sure else 0.4) * thickness


def _distance(a: Box, b: Box) -> float:
    first, second = (_points(box.core)[:: len(box.core) // 100 + 1] for box in (a, b))
    return float(abs(first[:, None] - second).min())


def _fewest_letters(box: Box) -> float:
    """Judging by how long its core is. Textures score low, and tangles of fine print are thin."""
    length = cv2.arcLength(cv2.approxPolyDP(box.core, 4, closed=True), closed=True) / 2
    thickness = cv2.contourArea(box.core) / max(1, length)
    return length / thickness / 1.5 if box.score > 0.6 and thickness > _THINNEST else 0


def _share_a_circle(a: Box, b: Box) -> bool:
    """Two tangents of a circle make equal and opposite angles with the chord between them."""
    chord = math.atan2(b.y - a.y, b.x - a.x)
    first, second = (math.remainder(box.angle - chord, math.pi) for box in (a, b))
    near = math.dist((a.x, a.y), (b.x, b.y)) < 2 * (a.length + b.length)
    alike = 0.5 < a.height / b.height < 2 and abs(math.sin(a.angle - b.angle)) > 0.2
    return near and alike and abs(math.remainder(first + second, math.pi)) < 0.3


def _attempts(
    picture: Picture, seeds: list[Line], scale: float, search: Search, read: Read
) -> Iterator[list[Line]]:
    cores = [_points(seed.box.core) for seed in seeds]
    outline = np.concatenate([_even(np.append(core, core[0])) for core in cores])
    hull = _points(cv2.convexHull(np.concatenate([seed.box.core for seed in seeds])))
    for points in (_on_one_circle(outline, _NEAR / scale), hull):
        for _ in range(2):  # the first search shows where the circle really is
            circle, radius = _circle(points, picture)
            half = min(radius, np.clip(0.4 * radius * scale, *_BAND) / scale)
            curves = _follow(picture, circle, half, scale, search)
            yield (found := _both_ways(curves, read))
            if not (legible := [x for x in found if x.confidence > 0.6 and len(x.text) > 3]):
                break
            paths = np.concatenate([curve.path for curve in curves])
            points = _on_one_circle(paths, 2 * _NEAR / scale)
            on_it = abs(paths[::16, None] - circle[::4]).min(axis=1).max() < 2 * _NEAR / scale
            whole = len(found) == 1 and len(paths) > 0.9 * abs(hull[:, None] - hull).max()
            if on_it and whole and legible[0].confidence > _WELL_READ:
                return
    turn = np.exp(1j * seeds[0].box.angle)
    middle = _even(_middle([core / turn for core in cores], 12 / scale)[0] * turn)
    half = _BAND[0] / scale
    yield _both_ways(_follow(picture, _extended(middle, half), half, scale, search), read)


def _rows_within(picture: Picture, seeds: list[Line], scale: float, search: Search) -> list[Curve]:
    """Close, straight lines that the detector has run together also look bent. Look closer."""
    turn = np.exp(1j * seeds[0].box.angle)
    points = np.concatenate([_points(seed.box.core) for seed in seeds]) / turn
    left, right, top, bottom = (f(x) for x in (points.real, points.imag) for f in (min, max))
    room = _BAND[0] / scale / 2
    middle = (np.arange(left - room, right + room) + 0.5j * (top + bottom)) * turn
    half = (bottom - top) / 2 + room
    closer = min(_CLOSER * scale, _CLOSE_SIDE / max(len(middle), 2 * half))
    return _follow(picture, middle, half, closer, search)


def _follow(
    picture: Picture, guess: Path, half: float, scale: float, search: Search
) -> list[Curve]:
    if not 16 < len(guess) < _LONGEST:
        return []
    grid = _band(guess, half, 1 / scale)
    return [_curve(parts, grid, scale) for parts in _end_to_end(search(_sampled(picture, grid)))]


def _both_ways(curves: list[Curve], read: Read) -> list[Line]:
    found = read(list(curves))
    doubtful = {x.box.turned_over(): x for x in found.values() if x.confidence < _WELL_READ}
    for box, line in read(list(doubtful)).items():
        if line.confidence > doubtful[box].confidence:
            found[doubtful[box].box] = line
    return list(found.values())


def _merged(lines: list[Line], seeds: list[Line], found: list[Line]) -> list[Line]:
    """The band also crosses straight lines, which keep their reading."""
    others = [line for line in lines if line not in seeds]
    new, replaced = [], set(seeds)
    for line in found:
        crossed = [other for other in others if _crosses(line.box, other.box)]
        if line.confidence > _READ and weight([line]) > max(1, weight(crossed)):
            new.append(line)
            replaced.update(crossed)
    return [line for line in lines if line not in replaced] + new


def _crosses(curve: Box, box: Box) -> bool:
    assert isinstance(curve, Curve)
    if isinstance(box, Curve):
        return bool(abs(curve.path[::8, None] - box.path[::8]).min() < box.height / 3)
    if math.dist((curve.x, curve.y), (box.x, box.y)) > curve.length + box.length + box.height:
        return False  # as most are, and this is far quicker
    inside = (curve.path - complex(box.x, box.y)) / np.exp(1j * box.angle)
    return bool(((abs(inside.real) < box.length / 2) & (abs(inside.imag) < box.height / 3)).any())


def _on_one_circle(points: Path, near: float) -> Path:
    """The most that are near a circle through three of them (RANSAC)."""
    points = points[:: len(points) // 200 + 1]
    a, b, c = np.random.default_rng(0).choice(points, (3, 150, 1))
    b, c = b - a, c - a
    centres = a + 1j * (abs(c) ** 2 * b - abs(b) ** 2 * c) / (2 * (b.conj() * c).imag + 1e-6)
    close = abs(abs(points - centres) - abs(a - centres)) < near
    return np.asarray(points[close[close.sum(axis=1).argmax()]])


def _circle(points: Path, picture: Picture) -> tuple[Path, float]:
    """The best fit and its radius. It starts in the widest gap, and runs rightwards at the text."""
    terms = np.stack([2 * points.real, 2 * points.imag, np.ones(len(points))], axis=1)
    x, y, _ = np.linalg.lstsq(terms, abs(points) ** 2)[0]
    centre = complex(x, y)
    radius = max(1.0, float(abs(points - centre).mean()))
    angles = np.sort(np.angle(points - centre))
    gaps = np.diff(angles, append=angles[0] + math.tau)
    middle = angles[gaps.argmax()] + gaps.max() / 2 + math.pi
    half = min(math.pi * radius, _LONGEST / 2 - 1)
    path = centre + radius * np.exp(1j * (middle + np.arange(-half, half) / radius))
    if radius * math.tau < _LONGEST and gaps.max() < 1.5:  # nearly a ring: look at the pixels
        path = np.roll(path, -_plainest(picture, path, radius))
    height, width = picture.shape[:2]
    inside = np.flatnonzero(
        (abs(path.real - width / 2) < width / 2) & (abs(path.imag - height / 2) < height / 2)
    )
    path = path[inside[0] : inside[-1]] if inside.size else path[:0]
    return (path[::-1] if math.sin(middle) > 0 else path), radius


def _plainest(picture: Picture, ring: Path, radius: float) -> int:
    """The middle of the stretch with the weakest edges."""
    grey = _sampled(picture, ring[None])[0].mean(axis=1)
    edges = (grey - np.roll(grey, 2)) ** 2
    side = round(radius / 5)
    return int(np.convolve(np.pad(edges, side, "wrap"), np.ones(2 * side + 1), "valid").argmin())


def _end_to_end(boxes: list[Box]) -> list[list[Box]]:
    """The parts of each line that runs along a band."""
    lines: list[list[Box]] = []
    for box in sorted((box for box in boxes if abs(box.angle) < 0.5), key=lambda box: box.x):
        for parts in lines:
            height = min(parts[-1].height, box.height)
            gap = box.core[:, 0, 0].min() - parts[-1].core[:, 0, 0].max()
            if (
                -height < gap < 1.5 * height
                and _distance(parts[-1], box) < max(0, gap) + height / 2
            ):
                parts.append(box)
                break
        else:
            lines.append([box])
    return lines


def _curve(parts: list[Box], grid: Path, scale: float) -> Curve:
    """A line that was found in a straightened band, back in the picture."""
    box = max(parts, key=lambda part: part.length)
    middle, thickness = _middle([_points(part.core) for part in parts], box.height / 2)
    grown = margin(len(middle), thickness)
    columns = np.clip(middle.real.astype(int), 0, grid.shape[1] - 1)
    path = grid[0, columns] + middle.imag * (grid[1, columns] - grid[0, columns])
    path = _extended(_even(path), 0.7 * grown / scale)
    return Curve.along(path, (thickness + grown) / scale, box.score)


def _middle(outlines: list[Path], smoothing: float) -> tuple[Path, float]:
    """The middle of each column of some shapes, and their usual thickness."""
    points = np.concatenate(outlines)
    corner = complex(points.real.min(), points.imag.min())
    shape = np.zeros((int(np.ptp(points.imag)) + 1, int(np.ptp(points.real)) + 1), np.uint8)
    for outline in outlines:
        cv2.fillPoly(shape, [(outline - corner).view(float).reshape(-1, 2).astype(np.int32)], (1,))
    thickness = shape.sum(axis=0)
    filled = np.flatnonzero(thickness)
    rows = shape.argmax(axis=0) + len(shape) - 1 - shape[::-1].argmax(axis=0)
    rows = np.interp(np.arange(len(thickness)), filled, rows[filled] / 2)
    rows = cv2.GaussianBlur(rows[None], (0, 1), smoothing, borderType=cv2.BORDER_REPLICATE)[0]
    usual = np.median(thickness) or np.median(thickness[filled])  # gaps can outweigh the shapes
    return corner + np.arange(len(rows)) + 1j * rows, float(usual)


def _points(outline: cv2.typing.MatLike) -> Path:
    return np.asarray(outline.reshape(-1, 2) @ [1, 1j])


def _even(points: Path) -> Path:
    along = np.concatenate([[0], abs(np.diff(points)).cumsum()])
    return np.asarray(np.interp(np.arange(max(2, along[-1])), along, points))


def _extended(path: Path, pixels: float) -> Path:
    steps = np.arange(1, pixels + 1)
    before, after = (np.exp(1j * np.angle(path[a] - path[b])) for a, b in ((0, 1), (-1, -2)))
    return np.concatenate([path[0] + before * steps[::-1], path, path[-1] + after * steps])


def _band(path: Path, half: float, step: float = 1) -> Path:
    """A grid of points whose middle row is the path."""
    at = np.arange(0, len(path) - 1, step)
    ahead, here, behind = (np.interp(at + d, np.arange(len(path)), path) for d in (4, 0, -4))
    down = 1j * np.exp(1j * np.angle(ahead - behind))
    return np.asarray(here + np.arange(-half, half, step)[:, None] * down)


def _sampled(picture: Picture, grid: Path) -> Picture:
    # remap refuses pictures with a side of 32,767 or more, so it gets only a part.
    x, y = grid.real.clip(0, picture.shape[1] - 1), grid.imag.clip(0, picture.shape[0] - 1)
    left, top = int(x.min()), int(y.min())
    part = picture[top : int(y.max()) + 2, left : int(x.max()) + 2]
    x, y = (x - left).astype(np.float32), (y - top).astype(np.float32)
    return np.asarray(cv2.remap(part, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE))
