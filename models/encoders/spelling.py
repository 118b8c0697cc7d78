"""Undoes disguised spelling, so that "k1ll", "k i l l" and "#KillThem" read as plain words."""

import html
import math
import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from itertools import islice, product

import ftfy
import regex

from memetag.models.runtime.once import once
from memetag.models.word_lists import bands

_LEXICONS = ("en", "es", "fr", "de", "pt", "it", "nl")
_RAREST = 670  # in centibels: a word that occurs once in five million
_LONGEST_WORD = 24
_UNKNOWN_LETTER = -12.0  # as a log frequency: a letter that belongs to no known word
_LIKELY_LETTER = -2.7  # English prose has about -1.6, and a foreign word cut into pieces under -3
_COMMON_WORD = -12.5  # about the 15,000 commonest
_ENDINGS = {"es", "ed", "er", "ers", "en", "ing", "ly", "ness", "ish"}
_MOST_READINGS = 32
_AS_WRITTEN = 3.0  # in favour of a known word with digits: "3d" is not "ed", but "h8" is "hate"
_ONE_LETTER_WORDS = set("абвжзиікосуя")

_CYRILLIC, _AS_LATIN = "аеорсухкмтнвіјѕԁһԛԝ", "aeopcyxkmthbijsdhqw"
_TO_LATIN = str.maketrans(
    _CYRILLIC + "αβεηικμνορτυχ" + "ᴀʙᴄᴅᴇꜰɢʜɪᴊᴋʟᴍɴᴏᴘʀꜱᴛᴜᴠᴡʏᴢɑɡ",
    _AS_LATIN + "abenikuvoptux" + "abcdefghijklmnoprstuvwyzag",
)
_GREEK_CAPITALS = str.maketrans("ΗΜΝΥΖ", "HMNYZ")  # their small forms look like other letters
_TO_CYRILLIC = str.maketrans(_AS_LATIN[:12], _CYRILLIC[:12])
_LEET = {
    "0": ["o"],
    "1": ["i", "l"],
    "3": ["e"],
    "4": ["a"],
    "5": ["s"],
    "6": ["g", "b"],
    "7": ["t"],
    "8": ["b", "ate"],
    "9": ["g"],
    "@": ["a"],
    "$": ["s"],
    "€": ["e"],
    "!": ["i", "l"],
    "|": ["l", "i"],
    "*": ["u", "i", "a", "e", "o"],
}
_MISREAD = {"i": ["i", "l"], "l": ["l", "i"]}  # beside digits, OCR cannot tell I from l
# Emoji that people type in place of a word. The others are decoration, and are dropped.
_EMOJI_WORDS = {
    "knife": "🔪🗡",
    "gun": "🔫",
    "bomb": "💣🧨",
    "punch": "👊🤛🤜",
    "coffin": "⚰",
    "shit": "💩",
    "trash": "🗑🚮",
    "monkey": "🐒🐵🦍🦧",
    "pig": "🐷🐖🐽",
    "rat": "🐀🐁",
    "dog": "🐶🐕",
    "snake": "🐍",
    "cockroach": "🪳",
    "germ": "🦠",
    "women": "👩👧🚺",
    "men": "👨👦🚹",
    "gay": "🌈👬👭",
    "trans": "⚧",
    "muslim": "🧕👳☪🕌",
    "jewish": "✡🕎🕍",
    "disabled": "♿🦽🦼",
}
_EMOJI = {ord(emoji): f" {word} " for word, each in _EMOJI_WORDS.items() for emoji in each}
# Letters on black discs and squares, which Unicode does not normalise.
_EMOJI |= {ord(first) + i: chr(ord("a") + i) for first in "🅐🅰" for i in range(26)}

_ENTITY = re.compile(r"&#?\w{1,24};")
_UNUSUAL_LINE = re.compile(r"(?m)^[ -~]*[^\n -~].*\n?")  # ftfy changes no other, and is slow
_INVISIBLE = regex.compile(r"[\p{Cf}\p{Variation_Selector}]|(?<=\p{Latin})\p{Mn}+")
_DECORATION = regex.compile(r"[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Regional_Indicator}]+")
_LETTERS = regex.compile(r"\p{L}+")
_LATIN, _IN_CYRILLIC = regex.compile(r"\p{Latin}"), regex.compile(r"\p{Cyrillic}")
_CYRILLIC_OR_GREEK = regex.compile(r"[\p{Cyrillic}\p{Greek}]")
_HASHTAG = regex.compile(r"#(\p{L}\w*)")
_CAMEL_HUMP = regex.compile(r"(?<=\p{Ll})(?=\p{Lu})|_")
_SYMBOL = r"[\p{Latin}\p{Cyrillic}\d@$]"
_SPACED = regex.compile(
    rf"(?<![\w'’]){_SYMBOL}([ .\-_*/]){_SYMBOL}(?:\1{_SYMBOL})+(?![^\W_]|['’]\w)"
)
_LEET_WORD = regex.compile(r"[\p{Latin}\d@$€]+(?:[!|*]+[\p{Latin}\d@$€]+)*")
_NOT_PLAIN_WORD = re.compile(r"(?<!\S)(?![a-z',.?]+(?!\S))\S+")  # most words need no closer look
_ENGLISH_LETTERS = re.compile(r"(?<![\w@])[a-z]{5,}\b")
_LONE_DIGIT = re.compile(r"(?<!\S)[14](?![^\s'])")
_UNIT = "st|nd|rd|th|er|am|pm|[ghklmx]|[kmg]b|kg|[ckm]m|ml|min|ft|oz|lbs?|mph"
_NUMBER = re.compile(rf"[$€]?\d+({_UNIT})?|\d*0s|@\w{{4,}}")


@lru_cache(maxsize=128)  # the encoders, the evidence and the language each ask for it
def plain(text: str) -> str:
    """The text in lower case and on one line, spelled as a reader would say it."""
    # ftfy would unescape until nothing is left, which takes a pass for each of "&amp;amp;amp;".
    text = _ENTITY.sub(lambda e: html.unescape(e[0]), text)
    text = _UNUSUAL_LINE.sub(lambda line: ftfy.fix_text(line[0], unescape_html=False), text)
    text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text)).replace("İ", "i")
    text = _DECORATION.sub(" ", text.translate(_EMOJI))
    text = _HASHTAG.sub(lambda tag: f" {_CAMEL_HUMP.sub(' #', tag[0])}", text)
    text = _in_one_alphabet(text)
    text = _SPACED.sub(lambda run: _joined(run[0]), text)
    spelled = _NOT_PLAIN_WORD.sub(_run_without_leet, text)
    if sum(a != b for a, b in zip(text.split(), spelled.split(), strict=True)) > 1:
        spelled = _LONE_DIGIT.sub(lambda digit: _LEET[digit[0]][0], spelled)  # "1 h4t3 y0u"
    text = _HASHTAG.sub(lambda tag: _LETTERS.sub(lambda run: _split(run[0]), tag[1]), spelled)
    unglued = _ENGLISH_LETTERS.sub(_unglued, text)
    return " ".join((unglued if unglued != text and is_english(unglued) else text).split())


def _in_one_alphabet(text: str) -> str:
    """In lower case, with look-alike letters from other alphabets replaced."""
    if text.isascii():
        return text.lower()
    # A letter with no double in the other alphabet shows which of the two the text is in.
    lower = text.lower()
    latin = len(_LATIN.findall(lower.translate(_TO_CYRILLIC)))
    cyrillic = len(_IN_CYRILLIC.findall(lower.translate(_TO_LATIN)))
    has_foreign_words = 10 * len(_CYRILLIC_OR_GREEK.findall(lower.translate(_TO_LATIN))) >= latin

    def respelled(word: str) -> str:
        if cyrillic > latin:
            return word.lower().translate(_TO_CYRILLIC if _IN_CYRILLIC.search(word) else {})
        as_latin = word.translate(_GREEK_CAPITALS).lower().translate(_TO_LATIN)
        disguised = _LATIN.search(word) or not has_foreign_words
        is_latin = disguised and len(_LATIN.findall(as_latin)) == len(as_latin)
        return as_latin if is_latin else word.lower()

    return str(_LETTERS.sub(lambda found: respelled(found[0]), text))


def _joined(spaced: str) -> str:
    letters = spaced[::2]
    if 2 * sum(map(str.isalpha, letters)) < len(letters):  # a count-down, a date or a score
        return spaced
    if len(letters) == 3 and set(letters) <= _ONE_LETTER_WORDS:  # as Russian sentences often have
        return spaced
    return _split("".join(_LEET.get(letter, [letter])[0] for letter in letters))


def _run_without_leet(run: re.Match[str]) -> str:
    return str(_LEET_WORD.sub(lambda word: _without_leet(word[0]), run[0]))


def _without_leet(word: str) -> str:
    if word.isalpha() or not _LATIN.search(word) or len(word) > _LONGEST_WORD:
        return word
    if _NUMBER.fullmatch(word):
        return word
    spellings = product(*((_LEET | _MISREAD).get(letter, [letter]) for letter in word))
    readings = ["".join(letters) for letters in islice(spellings, _MOST_READINGS)]
    lexicon = _lexicon(*_LEXICONS)
    if known := [reading for reading in readings if reading in lexicon]:
        best = max(known, key=lexicon.__getitem__)
        return word if lexicon.get(word, -math.inf) + _AS_WRITTEN > lexicon[best] else best
    if all(len(part) > 1 and part in lexicon for part in re.split("[!|@]+", word)):  # "wow!that"
        return word
    # "covid19" ends in a number, and "v3rm1n" does not.
    between_letters = regex.search(r"\p{L}[^\p{L}*]{1,2}\p{L}", word)
    return readings[0] if between_letters and readings[0].isalpha() else word


def is_english(text: str) -> bool:
    """By its common words. English has "la" and "das" too, but they are commoner elsewhere."""
    english, anywhere = _lexicon("en"), _lexicon(*_LEXICONS)
    words = _LETTERS.findall(text)
    common = (word for word in words if english.get(word, -math.inf) > _COMMON_WORD)
    return 3 * sum(english[word] >= anywhere[word] for word in common) >= 2 * len(words)


def _unglued(word: re.Match[str]) -> str:
    """OCR drops spaces too, as in "areastain". Only a run of common English words is split."""
    if word[0] in _lexicon(*_LEXICONS):
        return word[0]
    english = _lexicon("en")
    words = _split(word[0], english).split()
    frequency = sum(english.get(each, -math.inf) for each in words)
    likely = frequency > _LIKELY_LETTER * len(word[0]) and len(words[-1]) > 1
    is_ending = words[-1] in _ENDINGS and len(words) == 2
    return " ".join(words) if likely and not is_ending else word[0]


def _split(letters: str, lexicon: Mapping[str, float] | None = None) -> str:
    """The likeliest words in letters that have no spaces between them."""
    if not _LATIN.match(letters):
        return letters
    lexicon = lexicon or _lexicon(*_LEXICONS)
    best = [(0.0, 0)]  # for each prefix: its log frequency, and where its last word starts
    for end in range(1, len(letters) + 1):
        best.append(
            max(
                (best[i][0] + lexicon.get(letters[i:end], _UNKNOWN_LETTER * (end - i + 1)), i)
                for i in range(max(0, end - _LONGEST_WORD), end)
            )
        )
    words, end = [], len(letters)
    while end:
        words.append(letters[best[end][1] : end])
        end = best[end][1]
    return " ".join(reversed(words))


@once
def _lexicon(*languages: str) -> dict[str, float]:
    """Log frequencies of common words. English counts ten times, as most posts are in it."""
    found = [
        (math.log((1 if language == "en" else 0.1) * 10 ** (-rank / 100)), words)
        for language in languages
        for rank, words in enumerate(bands(language, _RAREST))
    ]
    # The commonest come last, so a word keeps its highest frequency.
    return {
        word: frequency
        for frequency, words in sorted(found)
        for word in words
        if len(word) > 1 or word in "aeiouy"
    }
