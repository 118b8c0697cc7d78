"""Schemas from a Schema Registry, through Confluent's client. It needs the extra."""

import asyncio
import io
import struct
import time
from contextlib import suppress
from datetime import datetime
from typing import Any
from uuid import UUID

from cachetools import TTLCache
from confluent_kafka.schema_registry import AsyncSchemaRegistryClient, Schema, SchemaRegistryError
from confluent_kafka.schema_registry.common.serde import SchemaId
from confluent_kafka.serialization import SerializationError

from memetag.models.errors import BadPost, SetupError
from memetag.stream import tokens
from memetag.stream.settings import WireSettings
from memetag.stream.wire.avro import AvroReader
from memetag.stream.wire.protobuf import ProtobufReader

_FRAME_BYTES = 128  # Confluent would read an endless number in a frame, in quadratic time
_ANSWER_SECONDS = 5
_SPREAD_SECONDS = 2  # for a new schema to reach every node of the registry
_BAD_IDS, _BAD_ID_SECONDS = 1024, 10
# The registry's own codes for no such subject, version and schema. A proxy's 404 has none.
_NOT_FOUND = (40401, 40402, 40403)

Reader = AvroReader | ProtobufReader


class Schemas:
    """What the registry cannot answer raises SetupError, and is never blamed on a post."""

    def __init__(self, settings: WireSettings) -> None:
        self._url, self._format = settings.schema_registry_url, settings.wire_format
        self._form = "serialized" if self._format == "protobuf" else None  # or it is .proto text
        self._readers: dict[int | UUID, Reader] = {}
        self._bad: TTLCache[int | UUID, tuple[str, str]] = TTLCache(_BAD_IDS, _BAD_ID_SECONDS)
        try:
            self._client = AsyncSchemaRegistryClient(_config(settings))
        except OSError as error:
            raise SetupError(
                f"Cannot load the Schema Registry's TLS files ({error}): check that they are PEM."
            ) from error

    async def reader(self, framed: bytes, posted_at: datetime | None) -> Reader:
        """Raises BadPost if the registry has no such schema, or it is of no use."""
        if (id := _schema_id(framed)) not in self._readers:
            if bad := self._bad.get(id):
                raise BadPost(*bad)
            try:
                self._readers[id] = await self._load(id, posted_at)
            except BadPost as problem:
                self._bad[id] = problem.code, problem.message
                raise
        return self._readers[id]

    def message(self, framed: bytes) -> tuple[list[int], int]:
        """Which message of a .proto file the frame names, outermost first, and its length."""
        frame = SchemaId(self._format.upper())
        length = frame.from_bytes(io.BytesIO(framed[:_FRAME_BYTES])).tell()
        return frame.message_indexes or [], length

    async def check(self) -> None:
        await self._ask(self._client.get_subjects(limit=1))

    async def _load(self, id: int | UUID, posted_at: datetime | None) -> Reader:
        # The client would keep a proxy's empty answer as the schema, for good.
        await self._client.clear_caches()  # type: ignore[no-untyped-call]
        schema = await self._by_id(id)
        if not schema and posted_at and abs(time.time() - posted_at.timestamp()) < _SPREAD_SECONDS:
            await asyncio.sleep(_SPREAD_SECONDS)
            schema = await self._by_id(id)
        if not schema:
            raise BadPost("unknown_schema", f"The registry has no schema {id}.")
        source = self._source(schema)
        if (kind := str(schema.schema_type).lower()) != self._format:
            message = f"The post's schema {id} is {kind}, and --wire-format is {self._format}."
            raise BadPost("wrong_wire_format", message)
        references: dict[str, str] = {}
        await self._gather(schema, references)
        try:
            reader = AvroReader if kind == "avro" else ProtobufReader
            return reader(source, references)
        except Exception as error:  # noqa: BLE001 (both libraries raise all kinds for a bad schema)
            message = f"The schema {id} cannot be parsed ({type(error).__name__})."
            raise BadPost("unknown_schema", message) from None

    async def _by_id(self, id: int | UUID) -> Schema | None:
        schema: Schema | None = await self._ask(
            self._client.get_schema(id, fmt=self._form)
            if isinstance(id, int)
            else self._client.get_schema_by_guid(str(id), fmt=self._form)
        )
        return schema

    def _source(self, schema: Schema) -> str:
        if not schema.schema_str:
            raise self._failure("gives no schema", "--schema-registry-url")
        return schema.schema_str

    async def _gather(self, schema: Schema, found: dict[str, str]) -> None:
        """Add all that it refers to, each after its own references."""
        for reference in schema.references or ():
            name, subject, version = reference.name or "", reference.subject, reference.version
            if name in found or not (subject and version):
                continue
            asked = self._client.get_version(subject, version, deleted=True, fmt=self._form)
            if not (registered := await self._ask(asked)):
                message = f"The registry has no version {version} of {subject}."
                raise BadPost("unknown_schema", message)
            found[name] = ""  # in case it leads back here
            await self._gather(registered.schema, found)
            del found[name]
            found[name] = self._source(registered.schema)

    async def _ask(self, question: Any) -> Any:
        """The answer, or None if the registry has no such thing."""
        try:
            return await question
        except SchemaRegistryError as error:
            if error.error_code in _NOT_FOUND:
                return None
            denied = error.http_status_code in (401, 403)
            fix = "its login, and the right to read schemas" if denied else "--schema-registry-url"
            # Without its words, which may quote the login.
            raise self._failure(f"answers {error.http_status_code}", fix) from None
        except SetupError:
            raise  # there is no token
        except Exception as error:  # noqa: BLE001 (the client passes on whatever went wrong)
            cause = f"{type(error).__name__}: {error}".removesuffix(": ")
            fix = "--schema-registry-url and --schema-registry-ca-file"
            raise self._failure(f"gives no answer ({cause})", fix) from None

    def _failure(self, problem: str, fix: str) -> SetupError:
        return SetupError(f"The Schema Registry at {self._url} {problem}: check {fix}.")


def _schema_id(framed: bytes) -> int | UUID:
    frame = SchemaId("AVRO")  # every format's frame opens as Avro's does
    with suppress(SerializationError, ValueError, struct.error):
        frame.from_bytes(io.BytesIO(framed))
    if frame.guid:
        return frame.guid
    # A registry's ids are positive and of 32 bits. It may answer another as it does in an outage.
    if frame.id and frame.id < 2**31:
        return frame.id
    raise BadPost("unknown_schema", "The post's frame holds no schema id.")


def _config(settings: WireSettings) -> dict[str, Any]:
    config: dict[str, Any] = {
        "url": settings.schema_registry_url,
        "timeout": _ANSWER_SECONDS,
        "max.retries": 0,  # the caller tries again, and may have to stop
    }
    files = {
        "ssl.ca.location": settings.schema_registry_ca_file,
        "ssl.certificate.location": settings.schema_registry_cert_file,
        "ssl.key.location": settings.schema_registry_key_file,
    }
    config |= {name: str(file) for name, file in files.items() if file}
    if password := settings.schema_registry_password:
        login = f"{settings.schema_registry_username}:{password.get_secret_value()}"
        config["basic.auth.user.info"] = login
    if settings.schema_registry_oauth:
        source = tokens.from_oidc(settings)
        named = {"bearer.auth.logical.cluster": settings.schema_registry_cluster or ""}
        if pool := settings.schema_registry_identity_pool:
            named["bearer.auth.identity.pool.id"] = pool

        async def bearer(fields: dict[str, str]) -> dict[str, str]:
            return {**fields, "bearer.auth.token": await source.get()}

        config |= {
            "bearer.auth.credentials.source": "CUSTOM",
            "bearer.auth.custom.provider.function": bearer,
            "bearer.auth.custom.provider.config": named,
        }
    return config
