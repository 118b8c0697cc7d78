"""A Protobuf message, as a JSON document with the field names of its .proto file."""

import base64
from collections.abc import Mapping
from typing import Any

# For the imports that a registry takes for granted: it puts them in the default pool.
import confluent_kafka.schema_registry.protobuf  # noqa: F401
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from pydantic import JsonValue

from memetag.stream.wire.binary import Cursor, as_base64, finite, invalid, text, timestamp

_VARINT, _FIXED64, _SIZED, _GROUP, _GROUP_END, _FIXED32 = range(6)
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

    def read(self, cursor: Cursor, indexes: list[int]) -> JsonValue:
        descriptor, data = self._message_at(indexes), cursor.rest()
        # First without parsing: two bytes of the record can become a message of hundreds.
        _count(Cursor(data), descriptor, len(data), 0)
        try:
            message = GetMessageClass(descriptor).FromString(bytes(data))
        except DecodeError:
            raise invalid(f"it is not a valid {descriptor.name}") from None
        return _document(message, cursor, 0)

    def _message_at(self, indexes: list[int]) -> Any:
        names, messages = [self._file.package], self._file.message_type
        for index in indexes:
            if not 0 <= index < len(messages):
                raise invalid("the schema has no such message")
            names.append(messages[index].name)
            messages = messages[index].nested_type
        return self._pool.FindMessageTypeByName(".".join(filter(None, names)))


def _count(cursor: Cursor, descriptor: Descriptor | None, end: int, depth: int) -> None:
    """Count a message's values, up to `end` or the end of its group."""
    cursor.count(depth, len(descriptor.fields) if descriptor else 0)  # it has room for each
    while cursor.at < end:
        cursor.count(depth)
        number, wire = divmod(cursor.unsigned(), 8)
        field = _field(descriptor, number)
        inner = field.message_type if field else None
        if wire == _SIZED:
            size = cursor.unsigned()
            if inner:
                _count(cursor, inner, cursor.at + size, depth + 1)
                continue
            if field and field.type not in _TEXT:
                cursor.count(depth, size // 10)  # packed numbers, at least this many
            cursor.take(size)
        elif wire == _VARINT:
            cursor.unsigned()
        elif wire == _GROUP:
            _count(cursor, inner, end, depth + 1)
        elif wire == _GROUP_END:
            return
        else:
            cursor.take(8 if wire == _FIXED64 else 4)


def _field(descriptor: Any, number: int) -> Any:
    """None for one that the schema lacks, which the parser keeps as bytes."""
    if not descriptor or number >= 2**29:
        return None
    try:
        known = descriptor.fields_by_number.get(number)
        return known or descriptor.file.pool.FindExtensionByNumber(descriptor, number)
    except KeyError:
        return None


def _document(message: Any, cursor: Cursor, depth: int) -> JsonValue:
    """Every field is there, so a path tells an empty list from a wrong name."""
    fields: dict[str, JsonValue] = {}
    cursor.count(depth, len(message.DESCRIPTOR.fields))
    for field in message.DESCRIPTOR.fields:
        value, inner = getattr(message, field.name), field.message_type
        if not field.is_repeated:
            unset = field.has_presence and not message.HasField(field.name)
            fields[field.name] = None if unset else _value(value, field, cursor, depth)
            continue
        cursor.count(depth, len(value))
        if inner and inner.GetOptions().map_entry:
            item = inner.fields_by_name["value"]
            # Sorted, since the order of a map differs from one process to the next.
            fields[field.name] = {
                str(key): _value(value[key], item, cursor, depth + 1) for key in sorted(value)
            }
        else:
            fields[field.name] = [_value(each, field, cursor, depth + 1) for each in value]
    return _unwrapped(message, fields)


def _value(value: Any, field: Any, cursor: Cursor, depth: int) -> JsonValue:
    if field.message_type:
        return _document(value, cursor, depth + 1)
    if field.enum_type and (known := field.enum_type.values_by_number.get(value)):
        return str(known.name)
    if isinstance(value, bytes):  # so is a string of proto2 that is not UTF-8
        return as_base64(value) if field.type == FieldDescriptor.TYPE_BYTES else text(value)
    return finite(value) if isinstance(value, float) else value


def _unwrapped(message: Any, fields: dict[str, JsonValue]) -> JsonValue:
    """Google's well-known types are the values that they stand for."""
    match message.DESCRIPTOR.full_name.partition("google.protobuf.")[::2]:
        case "", "Timestamp":
            return timestamp(message.seconds * 10**6 + message.nanos // 1000)
        case "", "Value":
            kind = message.WhichOneof("kind")
            return None if kind == "null_value" else fields.get(kind)
        case "", name if name == "Struct" or name.endswith("Value"):  # ListValue and the wrappers
            return next(iter(fields.values()), None)
    return fields
