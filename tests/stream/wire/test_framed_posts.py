"""Avro and Protobuf posts through a worker, while its Schema Registry comes and goes."""

import asyncio

import pytest
from kafka_rig import WebServer, until
from schema_registry import SchemaRegistry, message_class

from memetag.models.errors import SetupError
from memetag.stream.settings import KafkaSettings, WorkerSettings
from memetag.stream.tools import dead_letters, doctor

AVRO = {
    "type": "record",
    "name": "Upload",
    "fields": [
        {"name": "id", "type": "long"},
        {"name": "files", "type": {"type": "array", "items": "bytes"}},
    ],
}
PROTO = """
    name: "upload.proto" syntax: "proto3"
    message_type { name: "Upload"
        field { name: "id" number: 1 type: TYPE_INT64 }
        field { name: "links" number: 2 label: LABEL_REPEATED type: TYPE_STRING } }
"""


@pytest.fixture
def registry():
    with SchemaRegistry() as registry:
        yield registry


def test_an_outage_delays_posts_and_neither_fails_the_worker_nor_holds_up_its_stop(rig, registry):
    def refuse(request):
        request.reply(401, b'{"error_code": 401}')

    def retries():
        return worker.metric("memetag_schema_retries_total")

    serialize, registry.failure = registry.avro(AVRO), refuse
    rig.post("one partition", serialize({"id": 1, "files": [b"fine", b"harm"]}))
    rig.post("one partition", serialize({"id": 2, "files": []}))
    rig.flush()
    given = {"wire_format": "avro", "schema_registry_url": registry.url}
    worker = rig.worker(**given, image_base64_path="files.*", stall_timeout=3).ready()
    until(lambda: retries() > 4)  # one a second
    assert worker.get("/healthz")[0] == 200 and "answers 401" in worker.log
    assert not rig.verdicts()

    registry.failure = None
    harmful, empty = rig.wait("1", "2")
    assert [part["decision"] for part in harmful["parts"]] == ["allow", "review"]
    assert empty["decision"] == "skip"

    before, registry.failure = retries(), refuse
    rig.post("one partition", registry.avro(AVRO | {"name": "Newer"})({"id": 3, "files": []}))
    rig.flush()
    until(lambda: retries() > before)
    assert worker.process.stop() == 0
    assert sum(rig.committed().values()) == 2 and not rig.all_records("dead_letters")


def test_a_post_with_an_unknown_schema_is_replayed_and_its_link_retried(rig, registry):
    def answer(request):
        request.reply(200, b"harm") if len(cdn.paths) > 1 else request.reply(503)

    with WebServer(answer) as cdn:
        serialize = registry.protobuf(message_class("Upload", PROTO))
        rig.post("key", serialize({"id": 7, "links": [f"http://{cdn.host}/a"]}))
        known, registry.schemas = registry.schemas, []
        given = {"wire_format": "protobuf", "schema_registry_url": registry.url}
        given |= {"image_url_path": "links.*", "url_hosts": cdn.host}
        first = rig.worker(**given)
        (refused,) = rig.wait("key")
        assert refused["error"]["code"] == "unknown_schema"
        assert first.process.stop() == 0

        registry.schemas = known
        rig.worker(**given)
        settings = KafkaSettings(**rig.settings)
        asyncio.run(dead_letters.replay(settings, dead_letters.Selection(), lambda *_: None))
        (verdict,) = rig.wait("7")
    assert (verdict["decision"], verdict["source"]) == ("review", refused["source"])
    assert len(rig.all_records("retries")) == 2


def test_doctor_tries_the_registry(registry):
    settings = WorkerSettings(wire_format="avro", schema_registry_url=registry.url)
    assert list(doctor._schemas(settings)) == [("ok", f"{registry.url}, for avro")]
    registry.failure = lambda request: request.reply(403)
    with pytest.raises(SetupError, match="answers 403: check its login"):
        list(doctor._schemas(settings))
