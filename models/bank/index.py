"""PDQ hashes, searched by multi-index hashing (Norouzi, Punjani and Fleet, 2012).

A hash is 16 pieces of 16 bits. Two hashes within 31 bits differ by at most one bit in some piece,
so 16 × 17 look-ups find every one, among about 0.4% of the hashes.
"""

from array import array

import numpy as np
from numpy.typing import NDArray

from memetag.models.bank.entry import MAX_DISTANCE

_BYTES, _PIECES, _VALUES = 32, 16, 2**16
_FLIPS = np.array([0, *(1 << bit for bit in range(16))])
_TABLE_STARTS = np.arange(_PIECES)[:, None] * _VALUES
# More makes each search slower; fewer makes the tables be sorted more often.
_MOST_UNSORTED = 20_000


class PdqIndex:
    """Each hash has a slot. The tables may name a slot that has changed since they were sorted,
    which is harmless, because every candidate's distance is taken from the slot itself."""

    def __init__(self) -> None:
        self._hashes = bytearray()
        self._owners: list[bytes | None] = []
        self._free: list[int] = []
        self._unsorted = array("i")
        self._slots = np.empty(0, np.int32)  # table after table, each in the order of its piece
        self._starts = np.empty(0, np.int32)  # in `_slots`, of each value of each piece

    def add(self, owner: bytes, pdq: str) -> int:
        if self._free:
            slot = self._free.pop()
            self._owners[slot] = owner
        else:
            slot = len(self._owners)
            self._owners.append(owner)
        self._hashes[slot * _BYTES : (slot + 1) * _BYTES] = bytes.fromhex(pdq)
        self._unsorted.append(slot)
        return slot

    def remove(self, slot: int) -> None:
        self._hashes[slot * _BYTES : (slot + 1) * _BYTES] = bytes(_BYTES)
        self._owners[slot] = None
        self._free.append(slot)

    def hash(self, slot: int) -> str:
        return self._hashes[slot * _BYTES : (slot + 1) * _BYTES].hex()

    def near(self, pdq: str) -> list[tuple[bytes, int]]:
        """The owner and the distance of every hash within MAX_DISTANCE."""
        if not self._owners:
            return []
        self.settle()
        wanted = bytes.fromhex(pdq)
        slots = np.concatenate([self._candidates(wanted), np.array(self._unsorted)])
        words = np.frombuffer(self._hashes, np.uint64).reshape(-1, 4).take(slots, axis=0)
        bits = np.bitwise_count(words ^ np.frombuffer(wanted, np.uint64))
        distances = (bits[:, 0] + bits[:, 1]).astype(np.uint16) + (bits[:, 2] + bits[:, 3])
        close = distances <= MAX_DISTANCE
        found = dict(zip(slots[close].tolist(), distances[close].tolist(), strict=True))
        return [(owner, d) for slot, d in found.items() if (owner := self._owners[slot])]

    def settle(self) -> None:
        """Sort the tables again, if many hashes have come since the last time."""
        if len(self._unsorted) <= _MOST_UNSORTED:
            return
        pieces = np.frombuffer(self._hashes, np.uint16).reshape(-1, _PIECES)
        slots = np.empty((_PIECES, len(pieces)), np.int32)
        sizes = np.zeros(_PIECES * _VALUES + 1, np.int32)
        for table in range(_PIECES):
            piece = pieces[:, table].copy()
            slots[table] = np.argsort(piece, kind="stable")
            sizes[1:].reshape(_PIECES, -1)[table] = np.bincount(piece, minlength=_VALUES)
        self._slots, self._starts = slots.ravel(), np.cumsum(sizes, dtype=np.int32)
        self._unsorted = array("i")

    def _candidates(self, wanted: bytes) -> NDArray[np.int32]:
        if not self._slots.size:
            return self._slots
        buckets = (_TABLE_STARTS + (np.frombuffer(wanted, np.uint16)[:, None] ^ _FLIPS)).ravel()
        starts = self._starts[buckets]
        sizes = self._starts[buckets + 1] - starts
        ends = np.cumsum(sizes)
        places: NDArray[np.int64] = np.arange(ends[-1]) + np.repeat(starts - (ends - sizes), sizes)
        return self._slots[places]
