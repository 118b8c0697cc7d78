"""What the bank topic holds, and which of two records under one key stands.

The latest decision stands, in whatever order they were written. So a removal is a record with a
time, which is kept: with only a tombstone, old feedback that came again would bring an entry back.

The keys are SHA256 for an image, SHA256-HASH for one `overlay_text` on it, and pdq:HASH. Removing
an image also voids the decisions on its captions until then, even those that have yet to arrive.
"""

import logging
from datetime import datetime

from pydantic import ValidationError

from memetag.models.bank.bank import Bank
from memetag.models.bank.entry import Entry, Removal, image_of, rank
from memetag.models.errors import DataError
from memetag.stream import logs
from memetag.stream.wire.records import Record

# An image's removal is also written under these, since a later decision replaces that under SHA256.
REMOVED, FORGOTTEN = "removed:", "forgotten:"

log = logging.getLogger(__name__)


Change = Entry | Removal


class Decisions:
    def __init__(self, *, block_near_matches: bool = False) -> None:
        self.bank = Bank(block_near_matches=block_near_matches)
        # Keys whose last record lost to another. Compaction would keep the loser.
        self.misordered: set[str] = set()
        self._removed: dict[str, datetime] = {}

    def standing(self, key: str) -> Change | None:
        image = image_of(key)
        names = [key] if key == image else [key, image, REMOVED + image, FORGOTTEN + image]
        entry, times = self.bank.get(key), [self._removed[n] for n in names if n in self._removed]
        if not times:
            return entry
        removal = Removal(removed=key, decided_at=max(times))
        return entry if entry and rank(entry) > rank(removal) else removal

    def apply(self, change: Change) -> bool:
        """False, with nothing changed, if what stands outranks it."""
        standing = self.standing(change.key)
        if standing and rank(standing) > rank(change):
            return False
        if isinstance(change, Removal):
            self.bank.remove(change.key)
            self._removed[change.key] = change.decided_at
            self._void_captions(change)
        elif change != standing:
            self._removed.pop(change.key, None)
            self.bank.put(change)
        return True

    def read(self, record: Record) -> None:
        """Take in the bank topic's next record."""
        key = (record.key or b"").decode(errors="replace")
        if record.value is None:  # an operator's tombstone
            self.bank.remove(key)
            self._removed.pop(key, None)
            self.misordered.discard(key)
            return
        try:
            change = _parse(key, record.value)
        except DataError as error:
            log.error("Ignoring a record: %s", error, extra=logs.about(record, seldom=True))
            return
        (self.misordered.discard if self.apply(change) else self.misordered.add)(key)

    def _void_captions(self, removal: Removal) -> None:
        for entry in self.bank.captions(removal.key.removeprefix(REMOVED).removeprefix(FORGOTTEN)):
            if self.apply(Removal(removed=entry.key, decided_at=removal.decided_at)):
                self.misordered.add(entry.key)


def subject(key: str) -> str:
    """What a record is about. All the keys that bear on one image have the same subject."""
    return image_of(key.removeprefix(REMOVED).removeprefix(FORGOTTEN))


def inherit(entry: Entry, standing: Change | None) -> Entry:
    """A block that is repeated by sha256 alone keeps what was known of the picture."""
    if not isinstance(standing, Entry) or not entry.decision == standing.decision == "block":
        return entry
    text = standing.text if entry.text is None else entry.text
    return entry.model_copy(update={"pdq": entry.pdq or standing.pdq, "text": text})


def _parse(key: str, value: bytes) -> Change:
    change: Change
    try:
        change = Entry.from_bytes(value)
    except DataError as error:
        try:
            change = Removal.model_validate_json(value)
        except ValidationError:
            raise error from None
    if change.key != key:
        raise DataError("The bank entry is under another's key.")
    return change
