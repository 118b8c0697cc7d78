"""Which of two decisions stands. The bank, a post's match and the trainer all ask here."""

from datetime import datetime

from memetag.models.bank.entry import Entry, Match, Removal

Rank = tuple[datetime, int, int, bytes]


def rank(decision: Entry | Removal | Match) -> Rank:
    """The later wins. At one moment a removal does, then a block, so that arrival never decides."""
    if isinstance(decision, Removal):
        return decision.decided_at, 2, 0, b""
    known, content = 0, b""
    if isinstance(decision, Entry):
        # One decision is written again when its picture has been seen.
        known = (decision.pdq is not None) + (decision.text is not None)
        content = decision.to_bytes()
    return decision.decided_at, decision.decision == "block", known, content
