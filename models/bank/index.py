"""Finds the few entries that are worth comparing with a post, by their hashes and by their words.

Faiss does the search, by multi-index hashing (Norouzi, Punjani and Fleet, 2012): it looks up 16
pieces of a code, of 16 bits each, and measures only the codes that it finds there.
"""

from collections.abc import Iterator

import numpy as np

from memetag.models.bank.entry import MAX_DISTANCE
from memetag.models.bank.signature import PIECES, Signature, min_hashes, mirrored

Slots = tuple[int | None, int | None]  # of an entry's hash, and of its words

_PIECE_BITS = 16
_WORDS_APART = 215  # of 512 bits. Unrelated captions differ in 256, give or take 11.
_CROWDED = 200  # captions under one key, which is then a common phrase and tells little
_EACH_PIECE = np.arange(PIECES)


class _Table:
    """A search gives the `most` nearest codes within `radius`, so that its cost is bounded."""

    def __init__(self, bits: int, *, radius: int, most: int) -> None:
        import faiss  # which only a worker needs

        self._faiss = faiss.IndexBinaryMultiHash(bits, PIECES, _PIECE_BITS)
        self._radius, self._most = radius, most
        self._owners = np.empty(1024, object)  # the garbage collector would walk a list

    def add(self, owner: bytes, code: bytes) -> int:
        if (slot := self._faiss.ntotal) == len(self._owners):
            self._owners.resize(2 * slot, refcheck=False)
        self._faiss.add(np.frombuffer(code, np.uint8)[None])
        self._owners[slot] = owner
        return slot

    def remove(self, slot: int) -> bytes:
        """Gives the code. Faiss cannot give up a slot, so it is wiped."""
        import faiss

        codes = self._faiss.storage.xb  # type: ignore[attr-defined]
        row = faiss.rev_swig_ptr(codes.data(), codes.size()).reshape(self._faiss.ntotal, -1)[slot]
        code, row[:], self._owners[slot] = bytes(row), 0, b""
        return code

    def near(self, code: bytes, *, flips: int = 0) -> list[bytes]:
        """Of those with a piece that is at most `flips` bits off. Among equals, the newest."""
        if not self._faiss.ntotal:
            return []
        self._faiss.nflip = flips
        query = np.frombuffer(code, np.uint8)[None]
        _, distances, slots = self._faiss.range_search(query, self._radius + 1)
        nearest = slots[np.lexsort((-slots, distances))[: self._most]]
        return [owner for slot in nearest.tolist() if (owner := self._owners[slot])]


class Index:
    def __init__(self) -> None:
        # Apart, so that the captions of a popular template cannot crowd out a listed hash.
        self._bare = _Table(256, radius=MAX_DISTANCE, most=64)
        self._captioned = _Table(256, radius=MAX_DISTANCE, most=4)
        self._words = _Table(2 * PIECES * _PIECE_BITS, radius=_WORDS_APART, most=8)
        self._filed = np.zeros((PIECES, 2**_PIECE_BITS), np.int32)  # captions under each key

    def add(self, owner: bytes, signature: Signature) -> Slots:
        pdq, code = signature.pdq, _code(signature.words)
        return (
            self._hashes(bool(code)).add(owner, bytes.fromhex(pdq)) if pdq else None,
            self._words.add(owner, self._uncrowded(code, owner)) if code else None,
        )

    def remove(self, slots: Slots) -> None:
        of_hash, of_words = slots
        if of_hash is not None:
            self._hashes(of_words is not None).remove(of_hash)
        if of_words is not None:
            pieces = np.frombuffer(self._words.remove(of_words), np.uint16, PIECES)
            self._filed[_EACH_PIECE, pieces] -= 1

    def near(self, signature: Signature) -> Iterator[bytes]:
        """An owner may come more than once."""
        if code := _code(signature.words):
            yield from self._words.near(code)
        if pdq := signature.pdq:
            # Hashes within 31 bits differ by at most one bit in some piece. Without that flip, a
            # search is ten times as fast and finds nearly all, which is enough beside the words.
            for table, flips in ((self._bare, 1), (self._captioned, 0 if code else 1)):
                yield from table.near(bytes.fromhex(pdq), flips=flips)
                yield from table.near(bytes.fromhex(mirrored(pdq)))

    def _uncrowded(self, code: bytes, owner: bytes) -> bytes:
        """A crowded piece gives way to one of the owner's sha256, which is as good as random."""
        pieces = np.frombuffer(code, np.uint16, PIECES)
        crowded = self._filed[_EACH_PIECE, pieces] >= _CROWDED
        pieces = np.where(crowded, np.frombuffer(owner[-2 * PIECES :], np.uint16), pieces)
        self._filed[_EACH_PIECE, pieces] += 1
        return pieces.tobytes() + code[2 * PIECES :]

    def _hashes(self, has_words: bool) -> _Table:
        return self._captioned if has_words else self._bare


def _code(words: str | None) -> bytes:
    return (min_hashes(words) >> 8).astype(np.uint16).tobytes()
