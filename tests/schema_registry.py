"""A Schema Registry on loopback: as much of its API as Confluent's serializers and memetag use.

with SchemaRegistry() as registry:
    value = registry.avro(schema)({"id": "a"})
    rig.worker(wire_format="avro", schema_registry_url=registry.url)
"""

import json
import uuid
from urllib.parse import parse_qsl, unquote, urlsplit

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pool, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message_factory import GetMessageClass
from identity import Post
from kafka_rig import WebServer


def message_class(name, *files):
    """Each file is a FileDescriptorProto in text format, and stands after those that it imports."""
    pool = descriptor_pool.DescriptorPool()
    for known in ("any", "timestamp", "struct", "wrappers"):
        file = descriptor_pool.Default().FindFileByName(f"google/protobuf/{known}.proto")
        pool.AddSerializedFile(file.serialized_pb)
    for file in files:
        pool.Add(text_format.Parse(file, FileDescriptorProto()))
    return GetMessageClass(pool.FindMessageTypeByName(name))


class SchemaRegistry(WebServer):
    """`failure`, if set, answers each read in its place. `headers` are the last read's."""

    def __init__(self):
        super().__init__(self._answer)
        self.RequestHandlerClass = Post
        self.url = f"http://{self.host}"
        self.schemas, self.failure, self.headers = [], None, {}
        self.client = SchemaRegistryClient({"url": self.url})

    def avro(self, schema, references=(), **config):
        """Gives a function from a dict to a record's value, by Confluent's own serializer."""
        schema = Schema(json.dumps(schema), "AVRO", list(references))
        return _bound(AvroSerializer(self.client, schema, conf=_BY_TOPIC | config))

    def protobuf(self, message, **config):
        """The same for a `message_class`. The dict holds its fields."""
        serialize = _bound(ProtobufSerializer(message, self.client, _BY_TOPIC | config))
        return lambda fields, headers=None: serialize(message(**fields), headers)

    def _answer(self, request):
        url = urlsplit(request.path)
        path = [unquote(step) for step in url.path.split("/")[1:]]
        if request.command == "POST":
            return _reply(request, self._register(path[1], json.loads(request.body)))
        self.headers = request.headers
        if self.failure:
            return self.failure(request)
        match path:
            case ["subjects"]:
                return _reply(request, sorted({schema["subject"] for schema in self.schemas}))
            case ["schemas", "ids", id]:
                wanted, code = {"id": int(id)}, 40403
            case ["schemas", "guids", guid]:
                wanted, code = {"guid": guid}, 40403
            case ["subjects", subject, "versions", version]:
                wanted, code = {"subject": subject, "version": int(version)}, 40401
            case _:
                return _reply(request, {"error_code": 404, "message": "HTTP 404 Not Found"}, 404)
        for schema in self.schemas:
            if wanted.items() <= schema.items():
                serialized = dict(parse_qsl(url.query)).get("format") == "serialized"
                as_text = schema.get("schemaType") == "PROTOBUF" and not serialized
                return _reply(request, schema | {"schema": "syntax = ..."} if as_text else schema)
        return _reply(request, {"error_code": code, "message": "Not found"}, 404)

    def _register(self, subject, schema):
        versions = [known for known in self.schemas if known["subject"] == subject]
        for known in versions:
            if schema.items() <= known.items():
                return known
        place = {"subject": subject, "version": len(versions) + 1}
        ids = {"id": 100_001 + len(self.schemas), "guid": str(uuid.uuid4())}
        self.schemas.append(schema | place | ids)
        return self.schemas[-1]


_BY_TOPIC = {"subject.name.strategy.type": "TOPIC"}


def _bound(serializer):
    return lambda value, headers=None: serializer(
        value, SerializationContext("uploads", MessageField.VALUE, headers)
    )


def _reply(request, body, status=200):
    request.reply(status, json.dumps(body).encode())
