"""Makes a clean sentence look as if OCR had read it off a meme."""

import random
import re

# The text model ignores case, so these are OCR's confusions in both cases, lower-cased.
_CONFUSED = {
    "i": "l1",
    "l": "i1",
    "o": "0dq",
    "d": "o",
    "s": "5",
    "e": "cf",
    "c": "eg",
    "g": "c",
    "u": "vi",
    "v": "uy",
    "m": "nh",
    "n": "hm",
    "h": "nb",
    "r": "bn",
    "a": "o",
    "t": "f",
}


def as_if_read(text: str, rng: random.Random) -> str:
    if rng.random() < 0.5:
        text = re.sub(r"[.,;:!\"]", "", text)
    if rng.random() < 0.65:  # most captions are read without a fault
        return text
    spaces, letters = rng.choice([(0.15, 0.0), (0.05, 0.01), (0.0, 0.02), (0.3, 0.01)])
    read = []
    for c in text.lower():
        if c == " " and rng.random() < spaces:
            continue
        read.append(rng.choice(_CONFUSED[c]) if c in _CONFUSED and rng.random() < letters else c)
    return "".join(read)
