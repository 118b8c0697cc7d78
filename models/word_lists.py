"""wordfreq's lists of words, read from its files: importing it takes a third of a second."""

import gzip
from importlib.metadata import distribution
from itertools import islice

import msgpack


def bands(language: str, rarest: int) -> list[list[str]]:
    """The words in band `i` have a frequency of `-i` centibels, which is `10 ** (-i / 100)`."""
    size = "large" if language == "en" else "small"
    file = distribution("wordfreq").locate_file(f"wordfreq/data/{size}_{language}.msgpack.gz")
    with gzip.open(str(file)) as opened:
        items = msgpack.Unpacker(opened)
        items.read_array_header()
        return list(islice(items, 1, 1 + rarest))  # the first item names the format
