"""The client of an OpenAI-compatible endpoint, for second opinions and for keywords."""

import asyncio
import base64
import re
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal, TypeVar

import httpx
from httpx_retries import Retry
from pydantic import BaseModel, Field, SecretStr, ValidationError

from memetag.models.errors import SetupError

_LONGEST_REPLY = 2**20  # bytes
_MOST_TOKENS = 2_000  # an answer takes about 100, and a model may think first
_BUSY = (408, 429, 500, 502, 503, 504, 529)
_BACKOFF = Retry(total=10, backoff_factor=0.25)  # up to 0.5 s, 1 s, 2 s and so on
# Providers have no common code for it.
_FILTERED = re.compile(
    rb"content.?(filter|polic|management)|safety|moderation|prohibited|inappropriate|guardrail",
    re.IGNORECASE,
)

_Result = TypeVar("_Result")


@dataclass(eq=False)
class EndpointError(SetupError):
    """`cause` holds nothing of the request or the reply, either of which may quote the key."""

    status: Literal["timeout", "unavailable", "rate_limited", "refused", "invalid"]
    cause: str
    may_pass: bool = False
    retry_after: float = 0

    def __str__(self) -> str:
        return self.cause


class _Message(BaseModel):
    content: str | None = None


class _Choice(BaseModel):
    message: _Message = _Message()
    finish_reason: str | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)


class Endpoint:
    """Each request has a connection of its own, so it holds nothing that needs closing."""

    def __init__(
        self, url: str, model: str, key: SecretStr | None, *, seconds: float, patient: bool = False
    ) -> None:
        """`seconds` cover a whole request. A `patient` one asks again while the server is busy."""
        self._url, self._model = f"{url.rstrip('/')}/chat/completions", model
        headers = {"Accept-Encoding": "identity"}  # a compressed reply has no bound
        if key:
            headers["Authorization"] = f"Bearer {key.get_secret_value().strip()}"
        self._seconds, self._patient = seconds, patient
        self._client = partial(
            httpx.AsyncClient,
            headers=headers,
            verify=httpx.create_ssl_context(),
            timeout=None,
            # A proxy from the environment would read the key and the pictures in plain HTTP.
            trust_env=url.lower().startswith("https:"),
        )

    async def ask(
        self, text: str, jpeg: bytes | None, *, rules: str | None = None, schema: object = None
    ) -> str:
        """The model's answer, which is never empty. Raises EndpointError."""
        content: list[object] = [{"type": "text", "text": text}]
        if jpeg:
            picture = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
            content.insert(0, {"type": "image_url", "image_url": {"url": picture}})
        system = [{"role": "system", "content": rules}] if rules else []
        messages = [*system, {"role": "user", "content": content}]
        request: dict[str, object] = {"model": self._model, "messages": messages, "temperature": 0}
        if schema:
            named = {"name": "answer", "strict": True, "schema": schema}
            request["response_format"] = {"type": "json_schema", "json_schema": named}
            request["max_tokens"] = _MOST_TOKENS  # a schema allows white space without end
        backoff = _BACKOFF
        while True:
            try:
                return _answer(*await self._post(request))
            except EndpointError as error:
                if not (self._patient and error.may_pass) or backoff.is_exhausted():
                    raise
                backoff = backoff.increment()
                await asyncio.sleep(error.retry_after or backoff.backoff_strategy())

    async def _post(self, request: object) -> tuple[httpx.Response, bytearray]:
        body = bytearray()
        try:
            async with (
                asyncio.timeout(self._seconds),
                self._client() as client,
                client.stream("POST", self._url, json=request) as reply,
            ):
                async for chunk in reply.aiter_raw():
                    body += chunk
                    if len(body) > _LONGEST_REPLY:
                        break
        except TimeoutError:  # it may have been paid for, so it is not sent again
            raise EndpointError("timeout", f"no answer in {self._seconds:g} s") from None
        except Exception as error:  # noqa: BLE001 (httpx lets errors of TLS and sockets through)
            cut_off = isinstance(error, httpx.ReadError | httpx.RemoteProtocolError)
            raise EndpointError("unavailable", type(error).__name__, cut_off) from None
        return reply, body


def _answer(reply: httpx.Response, body: bytearray) -> str:
    code = reply.status_code
    if code in (400, 403, 422, 451) and _FILTERED.search(body):
        raise EndpointError("refused", "a content filter")
    if not reply.is_success:
        wait = 0.0
        with suppress(ValueError):  # the header is missing or malformed
            wait = _BACKOFF.parse_retry_after(reply.headers.get("Retry-After", ""))
        status: Literal["rate_limited", "unavailable"]
        status = "rate_limited" if code == 429 else "unavailable"
        wait = min(wait, _BACKOFF.max_backoff_wait)
        raise EndpointError(status, f"status {code}", code in _BUSY, wait)
    try:
        choice = _Completion.model_validate_json(body).choices[0]
    except ValidationError:
        raise EndpointError("invalid", "the reply is not a chat completion") from None
    if choice.finish_reason == "length" and not choice.message.content:
        raise EndpointError("invalid", "the model used up its tokens before it answered")
    # What came before a filter stepped in is a fragment.
    if choice.finish_reason == "content_filter" or not choice.message.content:
        raise EndpointError("refused", "a content filter, or an empty answer")
    return choice.message.content


def in_background(work: Coroutine[Any, Any, _Result]) -> Future[_Result]:
    """For callers that have no event loop, or one that is not ours to use."""
    with _starting:
        return asyncio.run_coroutine_threadsafe(work, _loop())


_starting = threading.Lock()


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="memetag-endpoint", daemon=True).start()
    return loop
