"""Vision-language models that say what is in a picture."""

import io
from collections.abc import Callable
from typing import Any

from PIL import Image

from memetag.models.errors import SetupError
from memetag.models.opinion.endpoint import Endpoint, EndpointError, in_background
from memetag.models.proof import proven_runtime
from memetag.trainer.settings import TrainSettings

Describer = Callable[[bytes], str]  # takes a JPEG; gives no text if a content filter stops it


def describer(settings: TrainSettings) -> Describer:
    return _local(settings) if settings.keywords == "local" else _endpoint(settings)


def _local(settings: TrainSettings) -> Describer:
    from transformers import AutoModelForImageTextToText, AutoProcessor

    device = proven_runtime(settings).device
    loaders: tuple[Any, Any] = AutoProcessor, AutoModelForImageTextToText
    try:
        # One tile is enough for keywords, and a picture split into tiles costs 17 times as much.
        processor = loaders[0].from_pretrained(settings.vlm, do_image_splitting=False)
        model = loaders[1].from_pretrained(
            settings.vlm, use_safetensors=True, dtype="auto" if device == "cuda" else "float32"
        )
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot load --vlm {settings.vlm}: {error}") from error
    model.to(device)

    def describe(jpeg: bytes) -> str:
        content = [
            {"type": "image", "image": Image.open(io.BytesIO(jpeg))},
            {"type": "text", "text": "Describe this image briefly."},
        ]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(device, model.dtype)
        tokens = model.generate(**inputs, max_new_tokens=48, do_sample=False)
        answer = tokens[0, inputs["input_ids"].shape[1] :]
        return str(processor.decode(answer, skip_special_tokens=True))

    return describe


def _endpoint(settings: TrainSettings) -> Describer:
    if not settings.vlm_url:
        raise SetupError("--keywords endpoint needs --vlm-url, such as http://localhost:8000/v1.")
    endpoint = Endpoint(settings.vlm_url, settings.vlm, settings.vlm_key, seconds=120, patient=True)

    def describe(jpeg: bytes) -> str:
        request = endpoint.ask("Give 10 keywords for this meme, with commas, and no more.", jpeg)
        try:
            return in_background(request).result()
        except EndpointError as error:
            if error.status == "refused":
                return ""
            raise SetupError(
                f"The keyword endpoint failed ({error}): check --vlm-url, --vlm and --vlm-key. "
                "A new run keeps the answers so far."
            ) from None

    return describe
