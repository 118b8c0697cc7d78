"""How posts are read: their format, their fields and their links."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, FilePath, SecretStr, field_validator, model_validator
from pydantic_settings import NoDecode

from memetag.models.settings import Settings
from memetag.stream.settings.oauth import OAuthSettings
from memetag.stream.settings.values import Seconds, Url, in_clear, is_address

_STEP = r"(\*|(?!\s|-\d+(\.|$))[^.*\[\]]+(?<!\s))"
_PATH = re.compile(rf"(?![$/]){_STEP}(\.{_STEP})*")


class WireSettings(OAuthSettings):
    wire_format: Literal["json", "avro", "protobuf"] = Field(
        default="json", description="Of posts. Raw images and plain JSON are read under each."
    )
    schema_registry_url: Url | None = Field(default=None, description="For Avro and Protobuf.")
    schema_registry_username: str | None = Field(default=None, description="Its user or API key.")
    schema_registry_password: SecretStr | None = Field(default=None, description="The password.")
    schema_registry_oauth: bool = Field(
        default=False, description="Log in to it with a token from --oauth-token-url."
    )
    schema_registry_cluster: str | None = Field(
        default=None, description="With a token on Confluent Cloud: the registry's id, as lsrc-1."
    )
    schema_registry_identity_pool: str | None = Field(
        default=None, description="With a token on Confluent Cloud: the pool's id, as pool-2."
    )
    schema_registry_ca_file: FilePath | None = Field(
        default=None, description="PEM authorities to trust there."
    )
    schema_registry_cert_file: FilePath | None = Field(
        default=None, description="A PEM client certificate, for mutual TLS."
    )
    schema_registry_key_file: FilePath | None = Field(
        default=None, description="Its PEM key, unencrypted, if that is a separate file."
    )

    @model_validator(mode="after")
    def _schema_registry(self) -> Self:
        user, oauth = self.schema_registry_username, self.schema_registry_oauth
        if (self.wire_format == "json") != (self.schema_registry_url is None):
            raise ValueError(
                "--schema-registry-url and --wire-format avro or protobuf go together."
            )
        if (user is None) != (self.schema_registry_password is None):
            raise ValueError(
                "--schema-registry-username and --schema-registry-password go together."
            )
        if oauth and (user or not self.oauth_token_url):
            raise ValueError("--schema-registry-oauth takes --oauth-token-url, and no user name.")
        if (user or oauth) and in_clear(self.schema_registry_url):
            raise ValueError("--schema-registry-url would send the login in clear: use https.")
        if self.schema_registry_key_file and not self.schema_registry_cert_file:
            raise ValueError("--schema-registry-key-file needs --schema-registry-cert-file.")
        return self


class FieldSettings(WireSettings):
    """Where a post keeps each field: keys, list positions or * for every item, joined with dots."""

    id_path: str = Field(default="id", description="Where JSON posts keep id, as a.b.0.c.")
    post_id_path: str = Field(default="post_id", description="The same for post_id.")
    image_base64_path: str = Field(
        default="image_base64", description="The same for image_base64; a.*.b takes each item."
    )
    image_url_path: str = Field(default="image_url", description="The same for image_url.")
    overlay_text_path: str = Field(default="overlay_text", description="The same for overlay_text.")
    caption_path: str = Field(default="caption", description="The same for caption.")
    metadata_path: str = Field(default="metadata", description="The same for metadata.")

    @field_validator("image_base64_path", "image_url_path", "overlay_text_path")
    @classmethod
    def _path(cls, path: str) -> str:
        if not _PATH.fullmatch(path):
            raise ValueError("join keys, list positions or * with dots, as in media.*.url")
        return path

    @field_validator("id_path", "post_id_path", "caption_path", "metadata_path")
    @classmethod
    def _path_to_one(cls, path: str) -> str:
        if "*" in path or not _PATH.fullmatch(path):
            raise ValueError("join keys and list positions with dots, as in a.b.0.c, with no *")
        return path

    @model_validator(mode="after")
    def _words_for_each_image(self) -> Self:
        lists = {path.count("*") for path in (self.image_base64_path, self.image_url_path)}
        if self.overlay_text_path.count("*") not in {0, *lists}:
            raise ValueError("--overlay-text-path needs as many * as the path of its images.")
        return self


class LinkSettings(Settings):
    url_hosts: Annotated[tuple[str, ...], NoDecode] = Field(
        default=(),
        description="Hosts that image_url may name, as cdn.example.com, *.example.com or "
        "host:port; several with commas. By default, none.",
    )
    url_timeout: Seconds = Field(default=30, description="Seconds for one download.")
    url_connections: int = Field(default=256, ge=1, description="Connections to any one host.")
    url_retry_seconds: Seconds = Field(
        default=6 * 3600, description="How long a link is retried before it is dead-lettered."
    )

    @field_validator("url_hosts", mode="before")
    @classmethod
    def _hosts(cls, given: str | list[str]) -> list[str]:
        text = given if isinstance(given, str) else ",".join(given)
        hosts = text.lower().replace(",", " ").split()
        if not all(is_address(host.removeprefix("*.")) for host in hosts):
            raise ValueError("give hosts as cdn.example.com, *.example.com or host:port")
        return hosts
