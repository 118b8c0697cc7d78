"""llama.cpp's server on loopback, with SmolVLM converted from its publisher's weights."""

import json
from contextlib import contextmanager
from pathlib import Path

import gguf
import httpx
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from memetag.local.process import LOOPBACK, Process, claim_port, listening
from memetag.local.programs import from_conda_forge

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_POSITIONS = "model.vision_model.embeddings.position_embedding.weight"


@contextmanager
def serving(cache, folder, key):
    """Gives the base URL."""
    program = from_conda_forge("llama.cpp==9222 cpu*", cache) / "bin/llama-server"
    source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    config = json.loads((source / "config.json").read_text())
    weights = load_file(source / "model.safetensors")
    _language_model(source, config, weights, folder / "text.gguf")
    _vision_model(config, weights, folder / "vision.gguf")
    port = claim_port()
    command = [program, "--model", folder / "text.gguf", "--mmproj", folder / "vision.gguf"]
    command += ["--host", LOOPBACK, "--port", str(port), "--api-key", key, "--offline"]
    command += ["--threads", "1", "--parallel", "1", "--ctx-size", "2048", "--no-warmup"]
    command += ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]
    server, url = Process("llama.cpp", command, folder / "log"), f"http://{LOOPBACK}:{port}"
    try:
        server.wait_until(lambda: listening(port) and httpx.get(f"{url}/health").is_success, 300)
        yield f"{url}/v1"
    finally:
        server.stop(grace=0)
        for file in folder.glob("*.gguf"):  # a gigabyte, and pytest keeps its folders
            file.unlink()


def _language_model(source, config, weights, file):
    text, writer = config["text_config"], gguf.GGUFWriter(file, "llama")
    writer.add_block_count(text["num_hidden_layers"])
    writer.add_context_length(text["max_position_embeddings"])
    writer.add_embedding_length(text["hidden_size"])
    writer.add_feed_forward_length(text["intermediate_size"])
    writer.add_head_count(text["num_attention_heads"])
    writer.add_head_count_kv(text["num_key_value_heads"])
    writer.add_rope_freq_base(text["rope_theta"])
    writer.add_layer_norm_rms_eps(text["rms_norm_eps"])

    tokenizer = json.loads((source / "tokenizer.json").read_text())
    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | special
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in tokens])
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)

    tensors = {"lm_head.weight": weights["lm_head.weight"]}
    for name, tensor in weights.items():
        if "text_model" in name:
            if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves
                halves = tensor.reshape(-1, 2, text["head_dim"] // 2, tensor.shape[1])
                tensor = halves.transpose(1, 2).reshape(tensor.shape)
            tensors[name.replace("text_model.", "")] = tensor
    _write(writer, gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, text["num_hidden_layers"]), tensors)


def _vision_model(config, weights, file):
    vision, writer = config["vision_config"], gguf.GGUFWriter(file, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    # One tile of half the side, for speed. It takes every other position, as the model does.
    writer.add_vision_image_size(vision["image_size"] // 2)
    writer.add_vision_preproc_image_size(vision["image_size"] // 2)
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    tensors = {n: t for n, t in weights.items() if "vision_model" in n or "connector" in n}
    name, side = _POSITIONS, vision["image_size"] // vision["patch_size"]
    tensors[name] = tensors[name].unflatten(0, (side, side))[::2, ::2].flatten(0, 1)
    _write(writer, gguf.TensorNameMap(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"]), tensors)


def _write(writer, names, tensors):
    for name, tensor in tensors.items():
        array = tensor.float().numpy()  # this build has no instructions for half precision
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
