"""The OIDC client that logs in to Kafka and to a Schema Registry."""

from typing import Self

from pydantic import Field, FilePath, SecretStr, model_validator

from memetag.models.settings import Settings
from memetag.stream.settings.values import Url, in_clear


class OAuthSettings(Settings):
    oauth_token_url: Url | None = Field(
        default=None, description="An OIDC provider's token endpoint, for client credentials."
    )
    oauth_client_id: str | None = Field(default=None, description="The client's id there.")
    oauth_client_secret: SecretStr | None = Field(default=None, description="Its secret.")
    oauth_scope: str | None = Field(default=None, description="The scope to ask for.")
    oauth_audience: str | None = Field(default=None, description="The audience to ask for.")
    oauth_ca_file: FilePath | None = Field(
        default=None, description="PEM authorities to trust there. By default, the system's."
    )

    @model_validator(mode="after")
    def _oauth_client(self) -> Self:
        given = (self.oauth_token_url, self.oauth_client_id, self.oauth_client_secret)
        if any(given) and not all(given):
            raise ValueError(
                "Give all of --oauth-token-url, --oauth-client-id and --oauth-client-secret."
            )
        if in_clear(self.oauth_token_url):
            raise ValueError("--oauth-token-url would send the secret in clear: use https.")
        return self
