"""On a worker's PYTHONPATH, this puts the pipeline beside it in place of the real one."""

import os
from pathlib import Path

import memetag.models

memetag.models.__path__.insert(0, str(Path(__file__).parent))

if os.environ.get("STAND_IN_COMMITS_EARLY"):
    from memetag.stream.kafka.ledger import Ledger

    highest = {}

    def finish(self, ticket, finish=Ledger.finish):
        """The bug that stock Faust has: it commits past a record that is not finished."""
        finish(self, ticket)
        end = highest[ticket.partition] = max(highest.get(ticket.partition, 0), ticket.offset + 1)
        self.uncommitted[ticket.partition] = end

    Ledger.finish = finish
