"""Bearer tokens: from an OIDC provider by client credentials, or signed for Amazon MSK."""

import asyncio
import re
import ssl
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import quote_plus

import httpx
from pydantic import BaseModel, Field, SecretStr, ValidationError

from memetag.models.errors import SetupError
from memetag.stream.settings import OAuthSettings

_ANSWER_SECONDS = 5
_REUSE_SECONDS = 60  # at most, so that a revoked token or a retired key soon goes
_REST_SECONDS = 2  # after a failure: Kafka's clients each ask ten times a second
# Only these words of a refusal are shown. The rest may quote the secret.
_OAUTH_ERROR = re.compile(r"\b(invalid|unauthorized|unsupported)_(client|request|scope|grant\w*)\b")


class Token(BaseModel):
    access_token: str = Field(pattern=r"^[!-~]+$", repr=False)
    expires_in: float = _REUSE_SECONDS


class Tokens:
    """One for all of a process's clients, on whichever thread and event loop they run."""

    def __init__(self, fetch: Callable[[], Token]) -> None:
        self._fetch = fetch
        self._lock = threading.Lock()
        self._token = self._problem = ""
        self._renew_at = self._expires_at = 0.0

    async def get(self) -> str:
        """Raises SetupError if there is no valid token and none can be had just now."""
        return await asyncio.to_thread(self._get)

    def _get(self) -> str:
        with self._lock:
            if (asked_at := time.monotonic()) >= self._renew_at:
                try:
                    token = self._fetch()
                except SetupError as error:
                    self._problem, self._renew_at = str(error), time.monotonic() + _REST_SECONDS
                else:
                    self._token, self._problem = token.access_token, ""
                    self._renew_at = asked_at + min(token.expires_in / 2, _REUSE_SECONDS)
                    self._expires_at = asked_at + token.expires_in
            if self._problem and time.monotonic() >= self._expires_at:
                raise SetupError(self._problem)
            return self._token


def from_oidc(settings: OAuthSettings) -> Tokens:
    assert settings.oauth_token_url and settings.oauth_client_id and settings.oauth_client_secret
    client = _OidcClient(
        url=settings.oauth_token_url,
        id=settings.oauth_client_id,
        secret=settings.oauth_client_secret,
        scope=settings.oauth_scope,
        audience=settings.oauth_audience,
        ca_file=settings.oauth_ca_file,
    )
    return _shared(client)


@cache
def from_aws(region: str) -> Tokens:
    try:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
    except ImportError:
        raise SetupError("--kafka-aws-region needs `pip install 'memetag[msk]'`.") from None

    def sign() -> Token:
        try:
            token, expires_ms = MSKAuthTokenProvider.generate_auth_token(region)
        except Exception as error:  # noqa: BLE001 (with no credentials it is an AttributeError)
            raise SetupError(
                f"Found no usable AWS credentials to log in to MSK with ({type(error).__name__}): "
                "give this process a role, AWS_PROFILE or AWS_ACCESS_KEY_ID."
            ) from None
        return Token(access_token=token, expires_in=expires_ms / 1000 - time.time())

    return Tokens(sign)


@dataclass(frozen=True, kw_only=True)
class _OidcClient:
    url: str
    id: str
    secret: SecretStr
    scope: str | None
    audience: str | None
    ca_file: Path | None

    def fetch(self) -> Token:
        form = {"grant_type": "client_credentials", "scope": self.scope, "audience": self.audience}
        endpoint = f"The token endpoint at {httpx.URL(self.url).netloc.decode()}"
        try:
            response = httpx.post(
                self.url,
                data={name: value for name, value in form.items() if value},
                auth=(quote_plus(self.id), quote_plus(self.secret.get_secret_value())),  # RFC 6749
                verify=ssl.create_default_context(cafile=self.ca_file),
                timeout=_ANSWER_SECONDS,
            )
            return Token.model_validate_json(response.raise_for_status().content)
        except httpx.HTTPStatusError:
            word = _OAUTH_ERROR.search(response.text)
            problem = f"answers {response.status_code}{f' {word[0]}' if word else ''}"
            fix = "--oauth-client-id, --oauth-client-secret and --oauth-scope"
        except (httpx.HTTPError, OSError) as error:
            problem, fix = f"cannot be reached ({error})", "--oauth-token-url and --oauth-ca-file"
        except ValidationError:
            problem, fix = "gave no access token", "--oauth-token-url"
        raise SetupError(f"{endpoint} {problem}: check {fix}.")


@cache
def _shared(client: _OidcClient) -> Tokens:
    return Tokens(client.fetch)
