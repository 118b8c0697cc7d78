"""Protobuf, read by Google's parser within a budget, in its JSON mapping.

Confluent's deserializer needs a class compiled from the .proto file, which a worker lacks.
"""

import base64
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

# For the imports that a registry takes for granted: it puts them in the default pool.
import confluent_kafka.schema_registry.protobuf  # noqa: F401
from google.protobuf import descriptor_pool, json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.internal.decoder import _DecodeVarint
from google.protobuf.message_factory import GetMessageClass

from memetag.stream.wire.binary import Budget, invalid

_VARINT, _FIXED64, _SIZED, _GROUP, _GROUP_END = range(5)
_TEXT = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)
_ROOT = "<post>"  # no import can name it


class ProtobufReader:
    def __init__(self, schema: str, references: Mapping[str, str]) -> None:
        """Each is a file's descriptor in base64. A reference is under the name that imports it."""
        pool, files = descriptor_pool.DescriptorPool(), {**references, _ROOT: schema}
        added: dict[str, FileDescriptorProto] = {}

        def add(name: str) -> None:
            if name in files:
                serialized = base64.b64decode(files[name], validate=True)
            else:
                serialized = descriptor_pool.Default().FindFileByName(name).serialized_pb
            file = added[name] = FileDescriptorProto.FromString(serialized)
            file.name = name
            for dependency in file.dependency:
                if dependency not in added:
                    add(dependency)
            pool.Add(file)

        add(_ROOT)
        self._pool, self._file = pool, added[_ROOT]

    def read(self, data: bytes, indexes: list[int]) -> object:
        descriptor = self._message_at(indexes)
        _count(memoryview(data), descriptor, Budget(len(data)))
        return _PRINTER._MessageToJsonObject(GetMessageClass(descriptor).FromString(data))

    def _message_at(self, indexes: list[int]) -> Any:
        names, messages = [self._file.package], self._file.message_type
        for index in indexes:
            if not 0 <= index < len(messages):
                raise invalid("the schema has no such message")
            names.append(messages[index].name)
            messages = messages[index].nested_type
        return self._pool.FindMessageTypeByName(".".join(filter(None, names)))


def _count(data: memoryview, descriptor: Any, budget: Budget) -> int:
    """Spend what parsing the message would make. Gives its length.

    The parser limits only depth: two bytes of a record can become a message of hundreds.
    """
    budget.spend(len(descriptor.fields) if descriptor else 0)  # it has room for each
    at = 0
    while at < len(data):
        budget.spend(1)
        tag, at = _DecodeVarint(data, at)
        field, wire = _field(descriptor, tag >> 3), tag & 7
        inner = field and field.message_type
        if wire == _SIZED:
            size, at = _DecodeVarint(data, at)
            if inner:
                _count(data[at : at + size], inner, budget)
            elif field and field.type not in _TEXT:
                budget.spend(size // 4)  # packed numbers
            at += size
        elif wire == _VARINT:
            _, at = _DecodeVarint(data, at)
        elif wire == _GROUP:
            at += _count(data[at:], inner, budget)
        elif wire == _GROUP_END:
            break
        else:
            at += 8 if wire == _FIXED64 else 4
    return at


def _field(descriptor: Any, number: int) -> Any:
    """None for one that the schema lacks, which the parser keeps as bytes."""
    with suppress(KeyError):
        return descriptor and (
            descriptor.fields_by_number.get(number)
            or descriptor.file.pool.FindExtensionByNumber(descriptor, number)
        )
    return None


class _Printer(json_format._Printer):  # type: ignore[misc]
    """`MessageToDict` fails a whole post for an `Any` of unknown type or a time out of range."""

    def _GenericMessageToJsonObject(self, message: Any) -> Any:
        if message.DESCRIPTOR.name == "Timestamp":
            with suppress(ValueError):
                return message.ToJsonString()
        return self._RegularMessageToJsonObject(message, {})

    _AnyMessageToJsonObject = _GenericMessageToJsonObject


# With empty lists, so that a path tells a post with no images from a wrong name.
_PRINTER = _Printer(preserving_proto_field_name=True, always_print_fields_with_no_presence=True)
