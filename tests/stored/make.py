"""Wrote the files beside it. It runs under release 0.2.0 (commit 1e0ae8f) and no other.

The weights are random, and the pictures are blocks of colour with their words in `overlay_text`.
"""

import base64
import io
import json
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from memetag.models import bundle, registry
from memetag.models.bank import Bank
from memetag.models.bank_entry import Entry
from memetag.models.gate import CcaSvmGate
from memetag.models.heads import serialise
from memetag.models.job import Job
from memetag.models.manifest import Manifest
from memetag.models.memetag import MemeTag
from memetag.models.pipeline import Pipeline
from memetag.models.post import Content, Envelope
from memetag.models.settings import ModelSettings

OUT = Path(sys.argv[1])
CLIP = {"encoder": "ViT-B-32-quickgelu/openai", "width": 512}
TEXTS = ["good morning", "the rude word", "a cat on a sofa", "rainfall by month", "see you soon"]


def text_model():
    """Its logit is 3 if a text has the word "rude", and otherwise -3."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "rude": 1}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    graph = helper.make_graph(
        [
            helper.make_node("Gather", ["table", "ids"], ["each"]),
            helper.make_node("ReduceMax", ["each"], ["logit"], axes=[1], keepdims=0),
        ],
        "text",
        [helper.make_tensor_value_info("ids", TensorProto.INT64, [1, "tokens"])],
        [helper.make_tensor_value_info("logit", TensorProto.FLOAT, [1])],
        [numpy_helper.from_array(np.float32([-3, 3]), "table")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    return {
        bundle.HATE_SPEECH: model.SerializeToString(),
        bundle.HATE_SPEECH_TOKENIZER: tokenizer.to_str().encode(),
    }


def saved(name, folder, with_text_model):
    torch.manual_seed(0)
    gate, memetag = CcaSvmGate(512, 1, 1), MemeTag(512, 8, [2, 2], 2)
    # The gate passes a text as far as its vector agrees with a random one.
    gate.image.weight.data.zero_()
    gate.text.weight.data.normal_()
    gate.dual.fill_(8), gate.intercept.fill_(-4), gate.gamma.fill_(0.25)
    memetag.tag_vectors.normal_()
    memetag.image.scale.spread.fill_(0.02), memetag.text.scale.spread.fill_(0.02)

    def part(slope, **fields):
        calibration = {"slope": slope, "intercept": -0.25}
        return {"calibration": calibration, "trained_on": {"née": 9}, "validation": {}, **fields}

    sizes = {"components": 1, "support_vectors": 1}
    tasks = {"harmful": ["no", "yes"], "target": ["individual", "community"]}
    manifest = Manifest(
        name=name,
        gate=part(1.5, kind="cca", threshold=0.5, memes_are="near", **sizes, **CLIP),
        memetag=part(
            2, shared_width=8, tasks=tasks, tags=["cat", "café"], keywords_from="clip", **CLIP
        ),
        hate_speech=part(1, base_model="a table", window=16) if with_text_model else None,
        review_threshold=0.6,
        false_positive_rate=1e-05,
    )
    files = {bundle.GATE: serialise(gate), bundle.MEMETAG: serialise(memetag)}
    bundle.Bundle.of(manifest, files | (text_model() if with_text_model else {})).save(folder, "")
    return folder


def picture(seed, format="PNG"):
    cells = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(cells).resize((64, 64), Image.Resampling.NEAREST).save(file, format)
    return file.getvalue()


with tempfile.TemporaryDirectory() as scratch:
    # The first promotion copies the bundle that ships, so a small one takes its place.
    bundle.DEFAULT = registry.DEFAULT = saved("earlier", Path(scratch, "earlier"), False)
    store = registry.Registry(OUT / "registry")
    store.promote(store.add(saved("tiny", Path(scratch, "tiny"), True)), replacing=None)
(store.root / ".lock").unlink(missing_ok=True)

pipeline = Pipeline.load(ModelSettings(registry=store.root, device="cpu"))
posts = [Content(image=picture(n), overlay_text=text) for n, text in enumerate(TEXTS * 2)]
posts.append(Content(image=picture(5, "GIF"), overlay_text=TEXTS[0]))  # a copy of a blocked one
posts.append(Content(image=picture(99)))
outcomes = pipeline.assess([Job(content=post) for post in posts])
seen = [outcome.assessment for outcome in outcomes]

when = {"decided_at": datetime(2027, 1, 2, 12, tzinfo=UTC), "moderator": "m-17"}
blocked = {"pdq": seen[5].pdq.hash, "text": seen[5].text, "labels": {"target": "community"}}
entries = [
    Entry(decision="block", sha256=posts[5].sha256, **blocked, **when),
    Entry(decision="allow", sha256=posts[6].sha256, text=seen[6].text, **when),
    Entry(decision="block", pdq=seen[7].pdq.hash, **when),
]
bank = Bank()
for entry in entries:
    bank.put(entry)
(OUT / "bank.jsonl").write_bytes(b"".join(entry.to_bytes() + b"\n" for entry in entries))

with (OUT / "verdicts.jsonl").open("w") as file:
    for n, (post, found) in enumerate(zip(posts, seen, strict=True)):
        match = bank.match(post.sha256, found, post.overlay_text)
        verdict = pipeline.judge.verdict(Envelope(id=str(n)), post.sha256, found, match=match)
        pairs = [e for frame in outcomes[n].features.frames for e in frame.embeddings.values()]
        vectors = b"".join(e.image.tobytes() + e.text.tobytes() for e in pairs)
        row = {
            "image_base64": base64.b64encode(post.image).decode(),
            "overlay_text": post.overlay_text,
            "vectors": base64.b64encode(vectors).decode(),  # CLIP's, of the picture and the words
            "verdict": verdict.model_dump(mode="json", exclude={"judged_at"}),
        }
        print(json.dumps(row), file=file)
