"""Records from Confluent's serializers, and hostile ones, against a registry on loopback."""

import asyncio
import base64
import json
import random
import ssl
import tracemalloc
import uuid
from dataclasses import replace
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest
import trustme
from confluent_kafka.schema_registry import Schema, SchemaReference, header_schema_id_serializer
from identity import IdentityProvider
from schema_registry import SchemaRegistry, message_class

from memetag.models.errors import BadPost, SetupError
from memetag.models.post import Source
from memetag.stream.settings import FieldSettings, WireSettings
from memetag.stream.wire import schemas
from memetag.stream.wire.codecs import is_framed
from memetag.stream.wire.parser import Parser
from memetag.stream.wire.records import Record

IMAGE = b"\x89PNG\x00\xff"
ENCODED = base64.b64encode(IMAGE).decode()
NOON = datetime(2027, 1, 2, 12, 0, 0, 5000, tzinfo=UTC)
ID = uuid.UUID(int=7)


def avro_record(name="Post", **fields):
    listed = [{"name": name, "type": type} for name, type in fields.items()]
    return {"type": "record", "name": name, "namespace": "app", "fields": listed}


def array(items):
    return {"type": "array", "items": items}


def logical(type, name, /, **more):
    return {"type": type, "logicalType": name, **more}


MEDIA = """
    name: "app/media.proto" package: "app" syntax: "proto3"
    message_type { name: "Media"
        field { name: "imageUrl" number: 1 type: TYPE_STRING oneof_index: 0 }
        field { name: "raw_bytes" number: 2 type: TYPE_BYTES oneof_index: 0 }
        oneof_decl { name: "source" } }
"""
UPLOAD = """
    name: "upload.proto" package: "app" syntax: "proto3"
    dependency: ["app/media.proto", "google/protobuf/timestamp.proto", "google/protobuf/any.proto",
                 "google/protobuf/struct.proto", "google/protobuf/wrappers.proto"]
    enum_type { name: "Kind" value { name: "POST" number: 0 } value { name: "REPLY" number: 1 } }
    message_type { name: "Other" }
    message_type { name: "Events" nested_type { name: "Upload"
        field { name: "upload_id" number: 1 type: TYPE_INT64 }
        field { name: "media" number: 2 label: LABEL_REPEATED type_name: ".app.Media" }
        field { name: "caption" number: 3 type_name: ".google.protobuf.StringValue" }
        field { name: "at" number: 4 type_name: ".google.protobuf.Timestamp" }
        field { name: "extra" number: 5 type_name: ".google.protobuf.Struct" }
        field { name: "kind" number: 6 type_name: ".app.Kind" }
        field { name: "weights" number: 7 label: LABEL_REPEATED type: TYPE_DOUBLE }
        field { name: "parent" number: 8 type_name: ".app.Events.Upload" }
        field { name: "detail" number: 10 type_name: ".google.protobuf.Any" }
        field { name: "seen_by" number: 9 label: LABEL_REPEATED type: TYPE_INT64 } } }
"""
Upload = message_class("app.Events.Upload", MEDIA, UPLOAD)
UPLOADED = {
    "upload_id": 2**60 + 1,
    "media": [{"imageUrl": "https://cdn.example/a"}, {"raw_bytes": IMAGE}],
    "caption": {"value": "ça va"},
    "at": NOON,
    "extra": {"tags": ["a", None, 1.5, {"b": True}]},
    "kind": "REPLY",
    "weights": [0.5, float("nan")],
}
# A field's type, what is written and what is read.
AVRO_VALUES = [
    ("long", -(2**63), -(2**63)),
    ("string", "ça va", "ça va"),
    ("bytes", IMAGE, ENCODED),
    ("boolean", True, True),
    ("float", 0.5, 0.5),
    ("double", float("inf"), None),
    (["null", "string"], None, None),
    (["null", "string", array("int")], [1, 2], [1, 2]),
    (array(["null", avro_record("Media", url="string")]), [{"url": "a"}], [{"url": "a"}]),
    ({"type": "map", "values": "app.Media"}, {"k": {"url": "b"}}, {"k": {"url": "b"}}),
    ({"type": "enum", "name": "Kind", "symbols": ["POST", "REPLY"]}, "REPLY", "REPLY"),
    (logical("long", "timestamp-millis"), NOON, "2027-01-02T12:00:00.005000Z"),
    (logical("long", "timestamp-millis"), 2**62, 2**62),
    (logical("long", "local-timestamp-micros"), 10**6, "1970-01-01T00:00:01"),
    (logical("int", "date"), date(1969, 12, 31), "1969-12-31"),
    (logical("int", "time-millis"), time(1, 2, 3), "01:02:03"),
    (logical("bytes", "decimal", precision=5, scale=2), Decimal("-1.50"), "-1.50"),
    (logical("string", "uuid"), ID, str(ID)),
    (logical("bytes", "decimal", precision=5), b"\xff" * 66, "/" * 88),
    (logical("fixed", "uuid", name="Id", size=16), ID.bytes, str(ID)),
    (logical("long", "of-our-own"), 3, 3),
]


@pytest.fixture
def registry():
    with SchemaRegistry() as registry:
        yield registry


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def reader(registry, run):
    """For a wire format, a function from a record's value to its document."""

    def reader(wire_format, **given):
        given = {"schema_registry_url": registry.url} | given
        parser = Parser(FieldSettings(wire_format=wire_format, **given))
        return lambda value, **more: run(parser.document(replace(record(value), **more)))

    return reader


def record(value):
    source = Source(topic="uploads", partition=0, offset=0)
    return Record(source=source, posted_at=None, key=None, value=value)


def frame(registry, schema):
    id = registry.client.register_schema("uploads-value", Schema(json.dumps(schema), "AVRO"))
    return id.to_bytes(5)


def varint(number):
    return bytes([number & 127 | 128]) + varint(number >> 7) if number > 127 else bytes([number])


def every_avro_type(registry):
    schema = avro_record(**{f"f{n}": type for n, (type, *_) in enumerate(AVRO_VALUES)})
    return registry.avro(schema)({f"f{n}": value for n, (_, value, _) in enumerate(AVRO_VALUES)})


def refusal(read, value, **more):
    with pytest.raises(BadPost) as problem:
        read(value, **more)
    return f"{problem.value.code}: {problem.value.message}"


def test_each_avro_type_becomes_json(registry, reader):
    document = reader("avro")(every_avro_type(registry))
    assert document == {f"f{n}": expected for n, (*_, expected) in enumerate(AVRO_VALUES)}


def test_an_empty_avro_uuid_spoils_no_post(registry, reader):
    value = frame(registry, avro_record(id=logical("string", "uuid"))) + b"\0"
    assert reader("avro")(value) == {"id": ""}


def test_avro_references_are_followed_once_each(registry, reader):
    def register(schema, *names):
        references = [SchemaReference(f"app.{name}", name, 1) for name in names]
        registry.client.register_schema(
            schema["name"], Schema(json.dumps(schema), "AVRO", references)
        )

    register(avro_record("User", age="int"))
    register(avro_record("Media", owner="User"), "User")
    references = [SchemaReference(f"app.{name}", name, 1) for name in ("Media", "User")]
    post = {"author": {"age": 1}, "media": [{"owner": {"age": 2}}]}
    value = registry.avro(avro_record(author="User", media=array("Media")), references)(post)
    registry.paths.clear()
    read = reader("avro")
    assert [read(value), read(value)] == [post, post]
    assert len(registry.paths) == 3
    one_of_several = registry.avro(["app.Media", "app.User"], references)
    assert read(one_of_several({"age": 3})) == {"age": 3}


def test_a_nested_protobuf_message_keeps_the_names_of_its_file(registry, reader):
    read, serialize = reader("protobuf"), registry.protobuf(Upload)
    assert read(serialize(UPLOADED)) == {
        "upload_id": str(2**60 + 1),
        "media": [{"imageUrl": "https://cdn.example/a"}, {"raw_bytes": ENCODED}],
        "caption": "ça va",
        "at": "2027-01-02T12:00:00.005Z",
        "extra": {"tags": ["a", None, 1.5, {"b": True}]},
        "kind": "REPLY",
        "weights": [0.5, "NaN"],
        "seen_by": [],
    }
    empty = read(serialize({}) + b"\xa0\x06\x01")  # with a field that the schema lacks
    assert empty == {"upload_id": "0", "media": [], "kind": "POST", "weights": [], "seen_by": []}


def test_a_protobuf_field_with_no_json_form_spoils_no_post(registry, reader):
    detail = {"type_url": "type.googleapis.com/app.Unknown", "value": IMAGE}
    value = registry.protobuf(Upload)({"at": {"seconds": 10**15}, "detail": detail})
    document = reader("protobuf")(value)
    assert document["at"] == {"seconds": str(10**15), "nanos": 0}
    assert document["detail"] == detail | {"value": ENCODED}


def test_the_frame_may_be_a_header_with_a_guid(registry, reader):
    in_header, headers = {"schema.id.serializer": header_schema_id_serializer}, []
    value = registry.protobuf(Upload, **in_header)({"upload_id": 7}, headers)
    assert not is_framed(record(value)) and is_framed(replace(record(value), headers=headers))
    assert reader("protobuf")(value, headers=headers)["upload_id"] == "7"


@pytest.mark.parametrize(
    "start", [b"\0\0\0\x18ftypmp42", b"\0\0\0\x0cJXL \r\n", b"\0\0\0\x08wide", bytes(9), b"{}"]
)
def test_a_raw_file_is_not_taken_for_a_frame(start):
    assert not is_framed(record(start))


def test_what_is_not_avro_or_protobuf_is_read_as_before(reader):
    plain, header = reader("json", schema_registry_url=None), [("__value_schema_id", b"\1" * 17)]
    assert plain(b'{"id": 1}', headers=header) == reader("avro")(b'{"id": 1}') == {"id": 1}
    assert plain(b"\0\0\1\0\1\0 an icon") is reader("avro")(IMAGE) is None


def test_the_wrong_wire_format_is_named(registry, reader):
    value = registry.avro(avro_record(id="string"))({"id": "a"})
    for read in (reader("json", schema_registry_url=None), reader("protobuf")):
        assert refusal(read, value).startswith("wrong_wire_format")
        assert "--wire-format" in refusal(read, value)


def doubling(levels):
    """Records that take no bytes, and hold two of the one before."""
    schema = avro_record("R0")
    for n in range(1, levels):
        schema = avro_record(f"R{n}", a=schema, b=f"R{n - 1}")
    return schema


@pytest.mark.parametrize(
    ("schema", "body", "cause"),
    [
        (avro_record(a=array("null")), varint(10**7), "values"),
        (avro_record(a=array(avro_record("Empty"))), varint(10**7), "values"),
        (
            avro_record(a=array(array("null"))),
            varint(2000) + (varint(2000) + b"\0") * 1000,
            "values",
        ),
        (avro_record(a=array("int")), varint(2**62) + bytes(2**20), "over 100000 values"),
        (doubling(40), b"", "values"),
        (avro_record(next=["null", "Post"]), b"\x02" * 2**20, "nested over 64 deep"),
        (avro_record(a="bytes"), varint(2**40), "cut short"),
        (avro_record(a="bytes"), b"\x01", "cut short"),
        (avro_record(a="long"), b"\xff" * 2**10, "cut short"),
        (avro_record(a=["null", "int"]), b"\x04", "damaged"),
        (avro_record(a="int"), b"\x02\x02", "left over"),
        ("null", b"", "no fields"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_hostile_avro_is_refused_within_the_limits(registry, reader, schema, body, cause):
    read, value = reader("avro"), frame(registry, schema) + body
    tracemalloc.start()
    try:
        problem, (_, peak) = refusal(read, value), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert problem.startswith("invalid_record") and cause in problem
    assert peak < 8 * 2**20


def nested(depth):
    body = b""
    for _ in range(depth):
        body = b"\x42" + varint(len(body)) + body
    return body


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"\x12\x00" * 2**22, "over 100000 values"),
        (b"\x4a" + varint(2**23) + bytes(2**23), "over 100000 values"),
        (nested(70), "nested over 64 deep"),
        (nested(1000), "nested over 64 deep"),
        (b"\x7b" * 1000, "nested over 64 deep"),
        (b"\x12" + varint(2**40), "cut short"),
        (b"\x7a" + varint(2**40), "cut short"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_hostile_protobuf_is_refused(registry, reader, body, cause):
    problem = refusal(reader("protobuf"), registry.protobuf(Upload)({}) + body)
    assert problem.startswith("invalid_record") and cause in problem


def test_protobufs_parser_sets_no_limit_of_its_own_on_values():
    """Once it does, counting them beforehand is needless."""
    assert len(Upload.FromString(b"\x12\x00" * 10**6).media) == 10**6


@pytest.mark.parametrize("wire_format", ["avro", "protobuf"])
def test_a_damaged_record_is_json_or_a_bad_post(registry, reader, wire_format):
    avro = wire_format == "avro"
    sound = every_avro_type(registry) if avro else registry.protobuf(Upload)(UPLOADED)
    read, chance, outcomes = reader(wire_format), random.Random(0), set()
    for _ in range(300):
        value = bytearray(sound)
        at = chance.randrange(5, len(value))
        value[at : at + chance.randrange(3)] = chance.randbytes(chance.randrange(3))
        try:
            json.dumps(read(bytes(value)), allow_nan=False, ensure_ascii=False).encode()
            outcomes.add("read")
        except BadPost as problem:
            outcomes.add(problem.code)
    assert outcomes == {"read", "invalid_record"}


def test_a_schema_that_is_unknown_or_unusable_is_a_bad_post(registry, reader):
    read = reader("avro")
    for _ in range(2):
        assert refusal(read, (9).to_bytes(5)) == "unknown_schema: The registry has no schema 9."
    assert refusal(read, b"\0\xff\xff\xff\xff").startswith("unknown_schema")
    for header in (b"\1short", b"\0\1", b"?"):
        assert "no schema id" in refusal(read, b"\2", headers=[("__value_schema_id", header)])
    assert len(registry.paths) == 1
    assert "cannot be parsed" in refusal(read, frame(registry, avro_record(a="app.Missing")))


def test_a_new_posts_schema_gets_time_to_spread(registry, reader, monkeypatch):
    monkeypatch.setattr(schemas, "_SPREAD_SECONDS", 0.5)
    read, value = reader("avro"), registry.avro(avro_record(id="int"))({"id": 1})

    def not_yet(request):
        registry.failure = None
        request.reply(404, b'{"error_code": 40403, "message": "Schema not found"}')

    registry.failure = not_yet
    assert read(value, posted_at=datetime.now(UTC)) == {"id": 1}


@pytest.mark.parametrize(
    "answer",
    [
        (401, b'{"error_code": 401, "message": "hunter2 is wrong"}'),
        (403, b'{"error_code": 40301, "message": "Denied"}'),
        (404, b"<html>No such service</html>"),
        (404, b'{"error_code": 404, "message": "HTTP 404 Not Found"}'),
        (429, b""),
        (500, b'{"error_code": 50001, "message": "Store error"}'),
        (200, b"<html>Sign in</html>"),
        (200, b"{}"),
        "hang",
    ],
)
def test_a_failing_registry_is_not_blamed_on_the_post(registry, reader, monkeypatch, answer):
    if answer == "hang":
        monkeypatch.setattr(schemas, "_ANSWER_SECONDS", 0.5)
    read, value = reader("avro"), registry.avro(avro_record(id="int"))({"id": 1})
    registry.failure = lambda r: r.hang() if answer == "hang" else r.reply(*answer)
    with pytest.raises(SetupError, match=registry.url) as failure:
        read(value)
    assert "hunter2" not in str(failure.value)
    registry.failure = None
    assert read(value) == {"id": 1}


def test_each_login_reaches_the_registry(registry, reader):
    value = registry.avro(avro_record(id="int"))({"id": 1})
    reader("avro", schema_registry_username="key", schema_registry_password="a:b")(value)
    assert registry.headers["Authorization"] == f"Basic {base64.b64encode(b'key:a:b').decode()}"
    with IdentityProvider() as provider:
        cloud = {"schema_registry_cluster": "lsrc-1", "schema_registry_identity_pool": "pool-2"}
        reader("avro", schema_registry_oauth=True, **cloud, **provider.settings)(value)
    names = ("Authorization", "target-sr-cluster", "Confluent-Identity-Pool-Id")
    assert [registry.headers[n] for n in names] == [f"Bearer {provider.issued[0]}", *cloud.values()]


def test_mutual_tls(registry, reader, tmp_path):
    value, authority = registry.avro(avro_record(id="int"))({"id": 1}), trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    client = authority.issue_cert("client.example")
    pems = {
        "ca": authority.cert_pem,
        "cert": client.cert_chain_pems[0],
        "key": client.private_key_pem,
    }
    for name, pem in pems.items():
        pem.write_to_path(tmp_path / name)
    files = {f"schema_registry_{name}_file": tmp_path / name for name in pems}
    secure = SchemaRegistry()
    secure.schemas, secure.socket = registry.schemas, context.wrap_socket(secure.socket, True)
    with secure:
        url = {"schema_registry_url": f"https://{secure.host}"}
        assert reader("avro", **url, **files)(value) == {"id": 1}
        with pytest.raises(SetupError, match=r"CERTIFICATE_VERIFY_FAILED.*-ca-file"):
            reader("avro", **url)(value)


@pytest.mark.parametrize(
    ("given", "fix"),
    [
        ({"wire_format": "json"}, "--wire-format"),
        ({"schema_registry_url": None}, "--schema-registry-url"),
        ({"schema_registry_username": "key"}, "--schema-registry-password"),
        ({"schema_registry_username": "key", "schema_registry_password": "a"}, "use https"),
        ({"schema_registry_oauth": True}, "--oauth-token-url"),
    ],
)
def test_settings_that_cannot_work_are_refused(given, fix):
    with pytest.raises(ValueError, match=fix):
        WireSettings(**{"wire_format": "avro", "schema_registry_url": "http://a.example"} | given)
