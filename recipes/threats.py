"""The default bundle's last step, a refresh of `violence`: python recipes/threats.py BUNDLE

Memes use "I will kill you" as a joke so often that the text model learns to pass a bare threat.
The rows in `threats/` are short threats and harmless look-alikes, split by their phrasing.
"""

import sys
from pathlib import Path

from corpora import HERE, read

from memetag.models.bundles.bundle import Bundle
from memetag.models.detectors import load_detector
from memetag.models.runtime.device import Runtime
from memetag.models.settings import ModelSettings
from memetag.trainer.data.examples import Example
from memetag.trainer.data.samples import words_as_frame
from memetag.trainer.evaluate.card import model_card
from memetag.trainer.fit.refresh import refreshed


def with_threats(base: Bundle) -> Bundle:
    (old,) = (spec for spec in base.manifest.detectors if "violence" in spec.scores)
    detector = load_detector(old, base.files, Runtime.choose(ModelSettings(device="cpu")))
    rows = []
    for row in read(HERE / "threats/train.tsv"):
        scores = {"violence": float(row["label"] == "violence")}
        example = Example(source="threats", where=row["text"], split="train", scores=scores)
        rows.append((example, words_as_frame(row["text"], detector.encoders)))
    (fitted,) = refreshed(base, [detector], rows)
    # The other scores have no labels here, so they and their measurements stay as they are.
    scores = old.scores | {"violence": fitted.spec.scores["violence"]}
    new = fitted.spec.model_copy(update={"scores": scores})
    specs = [new if spec is old else spec for spec in base.manifest.detectors]
    files = {**base.files, **fitted.files}
    return Bundle.of(base.manifest.name, specs, files, base.manifest.ordinary)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    bundle = with_threats(Bundle.open(folder))
    bundle.save(folder, model_card(bundle, None))
