"""Text as a mirror shows it, or as water does."""

from dataclasses import replace

from memetag.models.images.decoding import Picture
from memetag.models.ocr.english import is_mostly_english, reads_as_english
from memetag.models.ocr.lines import Box, Line, Read, weight
from memetag.models.ocr.spelling import has_case

_DOUBTFUL = 0.96  # a mirrored line is seldom read with more confidence
_BEYOND_DOUBT = 0.99  # for words that are not English: in a mirror, Cyrillic can pass for Latin
_LEAST_SCORE = 0.7  # of a box. Below it, most are textures.
_PROMISING, _READ = 0.84, 0.93
_PROBE = 6  # the length that is tried first, in heights


def with_mirrors(picture: Picture, lines: list[Line], read: Read) -> list[Line]:
    """If the largest doubtful line reads well in a mirror, every line is tried that way."""
    doubtful = [line for line in lines if _may_be_mirrored(line, picture)]
    if not doubtful:
        return lines
    largest = max(doubtful, key=lambda line: line.box.length * line.box.height)
    part = largest.box.middle(_PROBE)
    probe = max(read(_mirrored(part)).values(), key=_confidence, default=largest)
    if _confidence(probe) < max(_PROMISING, largest.confidence - 0.05):
        return lines
    found = read(_mirrored(largest.box))
    whole = max(found.values(), key=_confidence, default=largest)
    if _confidence(whole) <= _READ or weight([whole]) <= weight([largest]):
        return lines
    found |= read([box for line in lines if line is not largest for box in _mirrored(line.box)])
    best = {
        line: max((found.get(box, line) for box in _mirrored(line.box)), key=_confidence)
        for line in lines
    }
    # Capitals that are upside down pass for mirrored ones.
    rival = weight(read([largest.box.turned_over()]).values())
    english = is_mostly_english(" ".join(line.text for line in best.values()), shortest=2)
    if not (english or _confidence(whole) > _BEYOND_DOUBT) or weight([whole]) <= rival:
        return lines
    # "TOM" and "MOT" both read well, and then follow their neighbours.
    return [
        new if new.confidence > max(_PROMISING, old.confidence - 0.01) else old
        for old, new in best.items()
    ]


def _may_be_mirrored(line: Line, picture: Picture) -> bool:
    box = line.box
    large = box.height >= 20 and box.length > max(2.5 * box.height, min(picture.shape[:2]) / 5)
    doubtful = box.score > _LEAST_SCORE and line.confidence < _DOUBTFUL
    return large and doubtful and not reads_as_english(line)


def _mirrored(box: Box) -> list[Box]:
    return [replace(box.turned_over(), mirrored=True), replace(box, mirrored=True)]


def _confidence(line: Line) -> float:
    return line.confidence if sum(map(has_case, line.text)) > 1 else 0
