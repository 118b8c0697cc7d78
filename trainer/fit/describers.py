"""Vision-language models that say what is in a picture."""

import base64
import io
import re
from collections.abc import Callable
from typing import Any

import httpx
from httpx_retries import Retry, retry_request
from PIL import Image

from memetag.models.errors import SetupError
from memetag.models.runtime.device import Runtime
from memetag.trainer.settings import TrainSettings

Describer = Callable[[bytes], str]  # takes a JPEG; gives no text if a content filter stops it

# Waits as long as Retry-After says, or else up to 0.5 s, 1 s, 2 s and so on.
_RETRY = Retry(
    total=10,
    allowed_methods=["POST"],
    status_forcelist=[408, 429, 500, 502, 503, 504, 529],
    retry_on_exceptions=[httpx.ReadTimeout, httpx.ReadError, httpx.RemoteProtocolError],
    backoff_factor=0.25,
)
# Providers have no common code for it.
_FILTERED = re.compile(
    r"content.?(filter|polic|management)|safety|moderation|prohibited|inappropriate|guardrail",
    re.IGNORECASE,
)


def describer(settings: TrainSettings) -> Describer:
    return _local(settings) if settings.keywords == "local" else _endpoint(settings)


def _local(settings: TrainSettings) -> Describer:
    from transformers import AutoModelForImageTextToText, AutoProcessor

    device = Runtime.choose(settings).device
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
    url, key = f"{settings.vlm_url.rstrip('/')}/chat/completions", settings.vlm_key
    headers = {"Authorization": f"Bearer {key.get_secret_value()}"} if key else {}

    def describe(jpeg: bytes) -> str:
        picture = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
        content = [
            {"type": "image_url", "image_url": {"url": picture}},
            {"type": "text", "text": "Give 10 keywords for this meme, with commas, and no more."},
        ]
        request = {
            "model": settings.vlm,
            "messages": [{"role": "user", "content": content}],
            "temperature": 0,
        }
        try:
            with httpx.Client(headers=headers, timeout=120) as client:
                return _answer(retry_request(client, "POST", url, retry=_RETRY, json=request))
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            # The error's own text would show the URL, which may hold a secret.
            status = isinstance(error, httpx.HTTPStatusError) and error.response.status_code
            raise SetupError(
                f"The keyword endpoint failed ({status or type(error).__name__}): check --vlm-url, "
                "--vlm and --vlm-key. A new run keeps the answers so far."
            ) from None

    return describe


def _answer(reply: httpx.Response) -> str:
    if reply.status_code in (400, 403, 422, 451) and _FILTERED.search(reply.text):
        return ""
    choice = dict(reply.raise_for_status().json()["choices"][0])
    if choice.get("finish_reason") == "content_filter":  # what came before it is a fragment
        return ""
    return str(dict(choice["message"]).get("content") or "")
