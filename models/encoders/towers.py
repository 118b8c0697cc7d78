"""A frozen open_clip model as two plain networks, and its tokenizer.

Importing this takes seconds. On a CPU it is needed once, to convert an encoder.
"""

import string
from pathlib import Path
from typing import Any, cast

import open_clip
import torch
from open_clip.tokenizer import HFTokenizer, SimpleTokenizer
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig

from memetag.models.errors import SetupError
from memetag.models.runtime.device import Runtime
from memetag.models.runtime.gpu.batched import BatchedNetwork, Shape, precision

_GPU_BATCH = 64


class ImageTower(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, clip: Any) -> None:
        super().__init__()
        config = open_clip.get_model_preprocess_cfg(clip)
        size = config["size"]
        self.side: int = size if isinstance(size, int) else size[0]
        self.visual = clip.visual
        self.register_buffer("mean", 255 * torch.tensor(config["mean"]))
        self.register_buffer("std", 255 * torch.tensor(config["std"]))

    def forward(self, pixels: Tensor) -> Tensor:  # (batch, side, side, 3) uint8 -> (batch, width)
        x = (pixels.to(self.mean.dtype) - self.mean) / self.std
        return functional.normalize(self.visual(x.permute(0, 3, 1, 2)).float(), dim=-1)

    def batched(self, runtime: Runtime) -> BatchedNetwork:
        return _batched(self, runtime, [(self.side, self.side, 3)], torch.uint8)


class TextTower(nn.Module):
    def __init__(self, clip: Any) -> None:
        super().__init__()
        self.clip = clip
        # Under a causal mask the end token cannot see the padding, so the padding can be cut.
        self.causal = (
            isinstance(clip, open_clip.CLIP)
            and clip.attn_mask is not None
            and clip.text_pool_type == "argmax"
            and isinstance(clip.text_projection, Tensor)
        )

    def forward(self, tokens: Tensor) -> Tensor:  # (batch, length) -> (batch, width)
        clip = self.clip
        if self.causal:
            n = tokens.shape[1]
            x = clip.token_embedding(tokens) + clip.positional_embedding[:n]
            mask = clip.attn_mask[:n, :n].contiguous()  # as a card's attention kernels need it
            x = clip.ln_final(clip.transformer(x, attn_mask=mask))
            end = tokens.argmax(dim=1)[:, None, None].expand(-1, 1, x.shape[2])
            x = x.gather(1, end)[:, 0] @ clip.text_projection
        else:
            x = clip.encode_text(tokens)
        return functional.normalize(x.float(), dim=-1)

    def batched(self, runtime: Runtime, lengths: list[int]) -> BatchedNetwork:
        """Each text must come padded to one of these lengths."""
        del self.clip.visual
        return _batched(self, runtime, [(length,) for length in lengths], torch.int64)


def _batched(
    tower: nn.Module, runtime: Runtime, shapes: list[Shape], dtype: torch.dtype
) -> BatchedNetwork:
    tower.to(runtime.device, precision(runtime))
    return BatchedNetwork(lambda x, _: tower(x), runtime, dict.fromkeys(shapes, _GPU_BATCH), dtype)


def load_towers(architecture: str, pretrained: str) -> tuple[ImageTower, TextTower]:
    """`pretrained` is one of open_clip's tags, or the path of a safetensors file."""
    if Path(pretrained).is_file():
        if not pretrained.endswith(".safetensors"):
            raise SetupError(f"{pretrained} is not a .safetensors file; pickles are not loaded.")
    elif pretrained not in open_clip.list_pretrained_tags_by_model(architecture):
        raise SetupError(
            f"open_clip has no weights {architecture}/{pretrained}: "
            "choose a pair from open_clip.list_pretrained(), or give a .safetensors file."
        )
    try:
        clip = open_clip.create_model(architecture, pretrained=pretrained)
    except (OSError, RuntimeError) as error:
        raise _unavailable(f"The encoder {architecture}/{pretrained}", error) from error
    clip.eval().requires_grad_(False)
    return ImageTower(clip).eval(), TextTower(clip).eval()


def load_tokenizer(architecture: str) -> tuple[Tokenizer, int, int]:
    """open_clip's tokenizer in the `tokenizers` library, its context length and its padding id.

    open_clip's own is slow to import, remembers every word it has seen, and stops reading where a
    text says "<end_of_text>".
    """
    on_the_hub = "hf_tokenizer_name" in open_clip.get_model_config(architecture)["text_cfg"]
    # A tokenizer's repository may hold no model's config, which transformers would ask for.
    options = {"config": PreTrainedConfig()} if on_the_hub else {}
    try:
        original = open_clip.get_tokenizer(architecture, **options)
    except OSError as error:
        raise _unavailable(f"The tokenizer of {architecture}", error) from error
    steps: list[normalizers.Normalizer] = []
    if isinstance(original, SimpleTokenizer):
        tokenizer = _clip_bpe(original)
    elif isinstance(original, HFTokenizer):
        tokenizer = cast(Tokenizer, original.tokenizer.backend_tokenizer)
    else:
        raise SetupError(f"The tokenizer of {architecture} is not supported: choose another.")
    if original.clean_fn("a.") == "a":
        punctuation = "".join(f"\\{c}" for c in string.punctuation)
        steps += [normalizers.Replace("_", " "), normalizers.Replace(Regex(f"[{punctuation}]"), "")]
    if original.clean_fn("A") == "a":
        steps.append(normalizers.Lowercase())
    steps += [normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip()]
    if tokenizer.normalizer:
        steps.append(tokenizer.normalizer)
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.no_padding()
    return tokenizer, original.context_length, original.pad_token_id or 0


def _unavailable(what: str, error: Exception) -> SetupError:
    return SetupError(
        f"{what} could not be loaded: check that huggingface.co can be reached, or fill HF_HOME "
        f"from a machine that can. ({error})"
    )


def _clip_bpe(original: SimpleTokenizer) -> Tokenizer:
    merges = sorted(original.bpe_ranks, key=original.bpe_ranks.get)
    tokenizer = Tokenizer(models.BPE(original.encoder, merges, end_of_word_suffix="</w>"))
    words = original.pat.pattern.split("|", len(original.all_special_ids))[-1]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(words), "removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<start> $A <end>",
        special_tokens=[("<start>", original.sot_token_id), ("<end>", original.eot_token_id)],
    )
    return tokenizer
