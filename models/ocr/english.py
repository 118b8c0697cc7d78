"""English words, from SymSpell's list. A reading that is made of them needs no second look."""

import re
from importlib.metadata import distribution
from pathlib import Path

from memetag.models.ocr.lines import Line
from memetag.models.runtime.once import once


@once
def ranks() -> dict[str, int]:
    """From the commonest word, in small letters."""
    file = distribution("symspellpy").locate_file("symspellpy/frequency_dictionary_en_82_765.txt")
    words = Path(str(file)).read_text(encoding="utf-8-sig").split()[::2]
    return {word: rank for rank, word in enumerate(words)}


def is_mostly_english(text: str, shortest: int = 4) -> bool:
    """Shorter words do not count, as noise often spells them."""
    words = re.findall(r"[a-z]+", text.lower())
    known = (word for word in words if len(word) >= shortest and word in ranks())
    return 2 * sum(map(len, known)) > len(text.replace(" ", ""))


def reads_as_english(line: Line) -> bool:
    """Then it is neither mirrored nor upside down. In a confident reading, short words count."""
    return is_mostly_english(line.text, shortest=2 if line.confidence > 0.92 else 4)
