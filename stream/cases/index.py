"""Finds the posts that a change to the bank may bear on. The bank then decides for each.

Each part of a post is a row of fixed size. Rows are searched by brute force, a block at a time, and
full blocks lie in a temporary file. So adding a row costs next to nothing, and memory is constant.
"""

import sqlite3
import struct
from collections.abc import Iterator
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from memetag.models.bank.entry import MAX_DISTANCE, Entry, image_of
from memetag.models.bank.signature import Signature, min_hashes, mirrored
from memetag.stream.cases.findings import Finding, Kept
from memetag.stream.cases.remembered import remembered

_BLOCK_ROWS = 16_384
_WORD_HASHES = 32
_SHARED_HASHES = 4  # of those. Copies share most of them, and unrelated captions seldom one.

ROW = np.dtype(
    [
        ("offset", "<i8"),  # of its record in the window topic, which the reader fills in
        ("line", "<u2"),
        ("again", "?"),  # the post had a verdict before
        ("posted_at", "<f8"),  # or 0
        ("found_at", "<f8"),
        ("position", "<i8"),  # the bank's, when the post was matched
        ("id", "<u8"),
        ("post", "<u8"),  # its id and its source
        ("image", "<u8"),
        ("entry", "<u8"),  # the image of the entry that it matched
        ("pdq", "<u8", 4),
        ("words", "u1", _WORD_HASHES),
    ]
)
_NAMESAKE = np.dtype([(name, ROW[name]) for name in ("post", "id", "posted_at", "found_at")])
_PLACE = np.dtype([(name, ROW[name]) for name in ("offset", "line", "post", "id", "posted_at")])
_OF_POST, _OF_PART = struct.Struct("<8xH?ddq8s8s"), struct.Struct(f"8s8s32s{_WORD_HASHES}s")

Rows = NDArray[np.void]


def rows_of(kept: Kept, line: int, position: int, *, again: bool) -> bytes:
    envelope, found_at = kept.envelope, kept.found_at.timestamp()
    posted_at = envelope.posted_at.timestamp() if envelope.posted_at else 0
    post = _hash(f"{envelope.source}\n{envelope.id}")
    start = _OF_POST.pack(line, again, posted_at, found_at, position, _hash(envelope.id), post)
    return b"".join([start + end for each in kept.findings for end in _row_ends(each)])


@remembered
def _row_ends(finding: Finding) -> list[bytes]:
    names = _name(finding.sha256), _name(finding.match.entry if finding.match else None)
    pdq, words = finding.found.pdq, _words(finding.found.text)
    codes = [bytes.fromhex(p.hash) for p in (pdq, *pdq.stored)] if pdq else [b""]
    return [_OF_PART.pack(*names, code, words) for code in codes]


class Probe(NamedTuple):
    """A change: it bears on its image, on the posts that it covered, and on its copies."""

    image: int
    hashes: NDArray[np.uint64]
    words: NDArray[np.uint8]

    @classmethod
    def of(cls, key: str, entry: Entry | None) -> Self:
        blocked = Signature()
        if entry and entry.decision == "block":
            blocked = Signature(pdq=entry.pdq, words=entry.words)
        hashes = bytes.fromhex(blocked.pdq + mirrored(blocked.pdq)) if blocked.pdq else b""
        return cls(
            int.from_bytes(_name(key), "little"),
            np.frombuffer(hashes, "<u8").reshape(-1, 4, 1),
            np.frombuffer(_words(blocked.words or ""), np.uint8)[:, None],
        )


class Columns:
    """A block, laid out for many probes."""

    def __init__(self, rows: Rows) -> None:
        self._images, self._entries, self._hashes, self._words = (
            np.ascontiguousarray(rows[name].T) for name in ("image", "entry", "pdq", "words")
        )

    def near(self, probe: Probe) -> NDArray[np.bool_]:
        found: NDArray[np.bool_] = (self._images == probe.image) | (self._entries == probe.image)
        for pdq in probe.hashes:
            found |= np.bitwise_count(self._hashes ^ pdq).sum(0, np.uint16) <= MAX_DISTANCE
        if probe.words.size:
            found |= (self._words == probe.words).sum(0, np.uint8) >= _SHARED_HASHES
        return found


class Index:
    def __init__(self) -> None:
        self._file = sqlite3.connect("", isolation_level=None)  # unnamed, so it ends with us
        self._file.execute("CREATE TABLE blocks (last INTEGER PRIMARY KEY, newest REAL, rows BLOB)")
        self._open = bytearray()

    def __len__(self) -> int:
        ((size,),) = self._file.execute("SELECT total(length(rows)) FROM blocks")
        return (int(size) + len(self._open)) // ROW.itemsize

    def close(self) -> None:
        self._file.close()

    def add(self, offset: int, packed: bytes) -> None:
        if len(packed) % ROW.itemsize:
            raise ValueError("These are not whole rows.")
        start = len(self._open)
        self._open += packed
        for row in range(start, len(self._open), ROW.itemsize):
            struct.pack_into("<q", self._open, row, offset)
        if len(self._open) >= _BLOCK_ROWS * ROW.itemsize:
            full, self._open = self._open, bytearray()
            newest = float(np.frombuffer(full, ROW)["found_at"].max())
            self._file.execute("INSERT INTO blocks VALUES (?, ?, ?)", (offset, newest, full))

    def expire(self, before: float) -> None:
        self._file.execute("DELETE FROM blocks WHERE newest < ?", (before,))

    def blocks(self, from_offset: int = 0) -> Iterator[Rows]:
        query = "SELECT rows FROM blocks WHERE last >= ?"
        for (block,) in self._file.execute(query, (from_offset,)):
            yield np.frombuffer(block, ROW)
        yield np.frombuffer(bytes(self._open), ROW)


def places_of(rows: Rows, posts: NDArray[np.uint64]) -> Rows:
    """Where the lines of these posts are. `posts` is sorted."""
    return _fields(rows, _PLACE, _among(rows["post"], posts))


def namesakes_of(rows: Rows, ids: NDArray[np.uint64]) -> Rows:
    """When the posts with these ids were judged. `ids` is sorted."""
    return _fields(rows, _NAMESAKE, _among(rows["id"], ids))


class Latest:
    """For each id, the post that was judged last. One that is judged again keeps its first time."""

    def __init__(self, namesakes: Rows) -> None:
        in_order = namesakes[namesakes["found_at"].argsort(kind="stable")]
        _, firsts = np.unique(in_order["post"], return_index=True)
        newest_first = in_order[np.sort(firsts)[::-1]]
        self._ids, newest = np.unique(newest_first["id"], return_index=True)
        self._latest = newest_first[newest]

    def edits(self, places: Rows) -> dict[int, float]:
        """For each of these posts that has an edit, when that was judged.

        An older post that was only slow to be judged is no edit.
        """
        latest = self._latest[self._ids.searchsorted(places["id"])]
        edited = (latest["post"] != places["post"]) & (latest["posted_at"] >= places["posted_at"])
        posts, times = places["post"][edited], latest["found_at"][edited]
        return dict(zip(posts.tolist(), times.tolist(), strict=True))


def by_post(places: Rows, most: int) -> list[Rows]:
    """In groups of at most so many posts, which lie close together in the topic."""
    _, firsts, posts = np.unique(places["post"], return_index=True, return_inverse=True)
    groups = firsts[posts] // most
    order = groups.argsort(kind="stable")
    return np.split(places[order], np.flatnonzero(np.diff(groups[order])) + 1)


def _fields(rows: Rows, kind: np.dtype[np.void], chosen: NDArray[np.bool_]) -> Rows:
    return rows[list(kind.names or ())][chosen].astype(kind)


def _among(values: NDArray[np.uint64], in_order: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """`np.isin` would sort `in_order` again for each block."""
    found: NDArray[np.bool_] = in_order.take(in_order.searchsorted(values), mode="clip") == values
    return found


def _name(key: str | None) -> bytes:
    return _hash(image_of(key)) if key else b""


def _hash(text: str) -> bytes:
    return blake2b(text.encode(), digest_size=8).digest()


@lru_cache(maxsize=1024)  # for reposts
def _words(text: str) -> bytes:
    return (min_hashes(text)[:_WORD_HASHES] >> 8).astype(np.uint8).tobytes()
