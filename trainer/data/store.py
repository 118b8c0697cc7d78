"""Features on disk, by content hash: a run resumes, and a refresh encodes only what is new."""

from collections.abc import Sequence
from pathlib import Path

from memetag.models.encoders.clip import Encoder
from memetag.models.extraction import extract, with_embeddings
from memetag.models.features import Features
from memetag.models.job import Stopwatch
from memetag.models.ocr.reader import Ocr
from memetag.models.post import Content
from memetag.trainer.data.database import Database


class FeatureStore:
    """Rows are keyed by the OCR's fingerprint; each holds embeddings by the encoder's."""

    def __init__(self, folder: Path, ocr: Ocr, *, any_reading: bool = False) -> None:
        """With `any_reading`, what another release or device has read is not read again."""
        self._any_reading = any_reading
        self.read_elsewhere: set[str] = set()
        self._execute = Database(folder).execute
        self._ocr = ocr

    def features(self, content: Content, encoders: Sequence[Encoder]) -> Features:
        """Stored features, with whatever they lack computed and stored. Raises BadPost."""
        key = (content.key, self._ocr.fingerprint)
        row = self._execute("SELECT value, ocr FROM features WHERE content = ? AND ocr = ?", *key)
        if not row and self._any_reading:
            latest = "SELECT value, ocr FROM features WHERE content = ? ORDER BY rowid DESC"
            if row := self._execute(latest, content.key):
                key = (content.key, row[1])
                self.read_elsewhere.add(content.key)
        stored = Features.from_bytes(row[0]) if row else None
        watch = Stopwatch()
        features = stored or extract(content, self._ocr, encoders[0], watch)
        for encoder in encoders:
            features = with_embeddings(features, features.frames, content, encoder, watch)
        if features is not stored:
            self._execute("REPLACE INTO features VALUES (?, ?, ?)", *key, features.to_bytes())
        return features

    def description(self, sha256: str, model: str) -> str | None:
        query = "SELECT value FROM descriptions WHERE sha256 = ? AND model = ?"
        row = self._execute(query, sha256, model)
        return row[0].decode() if row else None

    def keep_description(self, sha256: str, model: str, text: str) -> None:
        self._execute("REPLACE INTO descriptions VALUES (?, ?, ?)", sha256, model, text.encode())

    def note_thumbnail(self, original: str, sha256: str) -> None:
        """So that forgetting an image forgets what was made of it."""
        self._execute("INSERT OR IGNORE INTO thumbnails VALUES (?, ?)", original, sha256)
