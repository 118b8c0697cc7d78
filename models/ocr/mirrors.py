"""Text as a mirror shows it, or as water does."""

from dataclasses import replace

from memetag.models.images.decoding import Picture
from memetag.models.ocr.english import is_mostly_english
from memetag.models.ocr.lines import Box, Line, Read, weight
from memetag.models.ocr.spelling import has_case

_DOUBTFUL = 0.96  # a mirrored line is seldom read with more confidence
_BEYOND_DOUBT = 0.99  # for words that are not English: in a mirror, Cyrillic can pass for Latin
_PROMISING, _READ = 0.84, 0.93
_PROBE = 6  # the length that is tried first, in heights


def with_mirrors(picture: Picture, lines: list[Line], read: Read) -> list[Line]:
    """If the largest doubtful line reads well in a mirror, every line is tried that way."""
    doubtful = [line for line in lines if _may_be_mirrored(line, picture)]
    if not doubtful:
        return lines
    largest = max(doubtful, key=lambda line: line.box.length * line.box.height)
    part = replace(largest.box, length=min(largest.box.length, _PROBE * largest.box.height))
    probe = max(read(_mirrored(part)).values(), key=_confidence, default=largest)
    if _confidence(probe) < max(_PROMISING, largest.confidence - 0.05):
        return lines
    found = read([box for line in lines for box in _mirrored(line.box)])
    best = {
        line: max((found.get(box, line) for box in _mirrored(line.box)), key=_confidence)
        for line in lines
    }
    # Capitals that are upside down pass for mirrored ones.
    rival = max(weight([x]) for x in (largest, *read([largest.box.turned_over()]).values()))
    english = is_mostly_english(" ".join(line.text for line in best.values()), shortest=2)
    sure = _confidence(best[largest]) > (_READ if english else _BEYOND_DOUBT)
    if not sure or weight([best[largest]]) <= rival:
        return lines
    # "TOM" and "MOT" both read well, and then follow their neighbours.
    return [
        new if new.confidence > max(_PROMISING, old.confidence - 0.01) else old
        for old, new in best.items()
    ]


def _may_be_mirrored(line: Line, picture: Picture) -> bool:
    box = line.box
    large = box.height >= 20 and box.length > max(2.5 * box.height, min(picture.shape[:2]) / 5)
    return large and line.confidence < _DOUBTFUL and not is_mostly_english(line.text)


def _mirrored(box: Box) -> list[Box]:
    return [replace(box.turned_over(), mirrored=True), replace(box, mirrored=True)]


def _confidence(line: Line) -> float:
    return line.confidence if sum(map(has_case, line.text)) > 1 else 0
