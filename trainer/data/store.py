"""Features on disk, by content hash: a run resumes, and a refresh encodes only what is new."""

from collections.abc import Sequence

from memetag.models.encoders.encoder import Encoder
from memetag.models.extraction import Extraction
from memetag.models.features import Features
from memetag.models.ocr.networks import OcrNetworks
from memetag.models.ocr.reader import Ocr
from memetag.models.post import Content
from memetag.models.runtime.device import Runtime
from memetag.trainer.data.database import Database


class FeatureStore:
    """Rows that another release or device read are left as they are, and not used."""

    def __init__(self, runtime: Runtime) -> None:
        self._execute = Database(runtime.cache_dir).execute
        self._runtime = runtime
        self._ocr = Ocr(OcrNetworks.load(runtime))

    def features(self, content: Content, encoders: Sequence[Encoder]) -> Features:
        """With these encoders' vectors in each frame that has words. Raises BadPost."""
        key = (content.key, self._ocr.fingerprint)
        row = self._execute("SELECT value FROM features WHERE content = ? AND ocr = ?", *key)
        stored = Features.from_bytes(row[0]) if row else None
        extraction = Extraction(content, self._runtime)
        features = stored or extraction.read(self._ocr, encoders)
        features = extraction.encoded(features, [f.index for f in features.with_words], encoders)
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
