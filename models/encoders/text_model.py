"""The fine-tuned multilingual transformer that turns words into vectors.

A bundle holds its layers. Its table of embeddings and its tokenizer were not trained and are many
times larger, so they come from the model that it was tuned from.
"""

import hashlib
import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import PositiveInt
from safetensors import safe_open

from memetag.models.bundles.manifest import FileName, Frozen
from memetag.models.encoders.encoder import TextEncoder
from memetag.models.encoders.passages import Passage, Passages
from memetag.models.encoders.vocabulary import load_tokenizer
from memetag.models.errors import SetupError
from memetag.models.runtime.device import Runtime, fingerprint
from memetag.models.runtime.network import CpuNetwork

log = logging.getLogger(__name__)

WEIGHTS, TOKENIZER = "model.safetensors", "tokenizer.json"
_TABLE = "embeddings.npy"
_PASSAGES = 1  # raise it when a text's spelling or its passages change
_SENTENCE = "me on monday, waiting for friday"
_SECONDS_FOR_EACH_TOKEN = 1e-4


class TextModelSpec(Frozen):
    """Among the options of each detector that uses it. `layers` is among that detector's files."""

    base: str  # a name on the Hugging Face hub, or a folder
    weights_sha256: str
    tokenizer_sha256: str
    layers: FileName  # ONNX, from (1, tokens, width) embeddings to their (1, width) mean state
    window: PositiveInt  # in tokens


@dataclass(frozen=True, kw_only=True, eq=False)
class TextModel:
    spec: TextModelSpec
    passages: Passages
    windows: TextEncoder  # a row for each of `passages.windows`
    sentences: TextEncoder  # and for each of `passages.sentences`

    @classmethod
    def load(cls, spec: TextModelSpec, files: Mapping[str, bytes], runtime: Runtime) -> "TextModel":
        return cls.of_layers(spec, files[spec.layers], runtime)

    @classmethod
    @lru_cache(maxsize=2)  # a bundle's detectors share it, and so do its refreshed successors
    def of_layers(cls, spec: TextModelSpec, layers: bytes, runtime: Runtime) -> Self:
        base = fingerprint(spec.weights_sha256, spec.tokenizer_sha256)
        folder = runtime.converted(f"embeddings-{base}", lambda folder: _convert(spec, folder))
        table = np.asarray(np.load(folder / _TABLE, mmap_mode="r"))  # a memmap is slower to index
        tokenizer, unigram = load_tokenizer(folder / TOKENIZER, spec.tokenizer_sha256, runtime)
        passages = Passages(tokenizer, spec.window, unigram)
        form = [base, hashlib.sha256(layers).hexdigest(), spec.window, _PASSAGES]
        batched = None
        if runtime.batched:
            from memetag.models.encoders.batched_text import batched_layers

            example = np.array(table[passages.windows(_SENTENCE)[0].ids], np.float32)
            batched = batched_layers(layers, spec.window, example, runtime)
            form.append(runtime.device)
        network = batched or CpuNetwork(layers)
        dtype = table.dtype if batched else np.float32

        def encoder(cut: Callable[[str], list[Passage]]) -> TextEncoder:
            return TextEncoder(
                fingerprint=fingerprint(cut.__name__, *form),
                tokenise=lambda text: [passage.ids for passage in cut(text)],
                network=lambda texts: network([np.asarray(table[ids], dtype) for ids in texts]),
                seconds_for_each_token=_SECONDS_FOR_EACH_TOKEN,
            )

        windows, sentences = encoder(passages.windows), encoder(passages.sentences)
        return cls(spec=spec, passages=passages, windows=windows, sentences=sentences)


def fetch(base: str, name: str) -> tuple[Path, str]:
    """One of the base model's files, and its sha256."""
    import httpx
    from huggingface_hub import hf_hub_download

    try:
        file = Path(base, name) if Path(base).is_dir() else Path(hf_hub_download(base, name))
        with file.open("rb") as opened:
            return file, hashlib.file_digest(opened, "sha256").hexdigest()
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise SetupError(
            f"Cannot fetch {name} of the text model {base} ({error}). Without the Hugging Face "
            "hub, copy the cache of a machine that has run memetag, and set --cache-dir."
        ) from error


def _convert(spec: TextModelSpec, folder: Path) -> None:
    log.info("Fetching the vocabulary of %s, once.", spec.base)

    def checked(name: str, sha256: str) -> Path:
        file, found = fetch(spec.base, name)
        if found != sha256:
            raise SetupError(
                f"{file} is not the file that the bundle was trained with: delete it to fetch it "
                f"again, or point HF_HOME at a copy of {spec.base} with the sha256 {sha256}."
            )
        return file

    shutil.copyfile(checked(TOKENIZER, spec.tokenizer_sha256), folder / TOKENIZER)
    with safe_open(checked(WEIGHTS, spec.weights_sha256), "pt") as weights:
        name = next(key for key in weights.keys() if key.endswith("word_embeddings.weight"))  # noqa: SIM118
        np.save(folder / _TABLE, weights.get_tensor(name).half().numpy())
