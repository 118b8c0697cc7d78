"""An override that its library no longer calls would do nothing, and say nothing."""

import ast
import inspect
import re
from pathlib import Path

import aiokafka.client
import aiokafka.conn
import faust
import pytest
from aiokafka import AIOKafkaConsumer
from aiokafka.consumer import fetcher
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.consumer.subscription_state import Assignment, SubscriptionState
from aiokafka.record.default_records import DefaultRecordBatchBuilder, _DefaultRecordBatchPy
from faust.transport.drivers import aiokafka as driver

from memetag.stream.kafka import consumer, faust_hooks, group, hooks

OVERRIDES = {
    faust_hooks.FaustApp: (
        "logger BootStrategy _create_directories _wait_for_table_recovery_completed"
    ),
    faust_hooks.FaustApp.BootStrategy: "enable_kafka_producer",
    faust_hooks.FaustConsumer: "logger _new_consumer_thread verify_all_partitions_active",
    faust_hooks._Thread: "logger Worker _create_worker_consumer on_start",
    consumer.Consumer: "subscribe commit on_partitions_revoked on_partitions_assigned",
    group.GroupConsumer: "getmany commit",
    hooks._OAuthAuthenticator: "step",
}
# What we call, read or replace, by the part of the library that must still use that name.
USED = {
    faust.App: "_on_partitions_revoked _on_partitions_assigned",
    driver.Consumer: "_thread",
    driver.AIOKafkaConsumerThread: "_ensure_consumer thread_loop",
    AIOKafkaConsumer: "_client _coordinator _fetcher _subscription",
    GroupCoordinator: "request_rejoin fetch_committed_offsets",
    SubscriptionState: "subscription reassignment_in_progress",
    Assignment: "active tps all_consumed_offsets",
    fetcher.Fetcher: "_prefetch_backoff MemoryRecords",
    aiokafka.client.AIOKafkaClient: "MetadataRequest get_random_node",
    aiokafka.conn.AIOKafkaConnection: "OAuthAuthenticator",
    _DefaultRecordBatchPy: "_buffer",
}


def each(table):
    return [(owner, name) for owner, names in table.items() for name in names.split()]


def libraries_classes(owner):
    return [c for c in owner.__mro__ if c.__module__.startswith(("faust", "aiokafka", "mode"))]


def foreign_private_names(file):
    """Private attributes that a file uses on another object, or on itself without defining them."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    private = [n for n in nodes if isinstance(n, ast.Attribute) and re.match("_[a-z]", n.attr)]
    on_self = [n for n in private if ast.unparse(n.value) == "self"]
    defined = {n.attr for n in on_self if isinstance(n.ctx, ast.Store)}
    defined |= {n.name for n in nodes if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef)}
    foreign = [n for n in private if n not in on_self or n.attr not in defined]
    return {n.attr for n in foreign} - {"_exit", "_replace"}  # public in the standard library


@pytest.mark.parametrize(("ours", "name"), each(OVERRIDES))
def test_each_overridden_hook_is_still_in_its_library(ours, name):
    assert name in vars(ours)
    assert any(name in vars(theirs) for theirs in libraries_classes(ours))


@pytest.mark.parametrize(("owner", "name"), each(USED))
def test_each_private_name_is_still_in_its_library(owner, name):
    assert any(re.search(rf"\b{name}\b", inspect.getsource(c)) for c in libraries_classes(owner))


def test_a_batch_with_a_changed_byte_fails_its_checksum():
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 2**16)
    builder.append(0, 0, b"key", b"an image", [])
    sound = bytes(builder.build())
    batches = hooks._Batches(sound + sound.replace(b"image", b"imago") + sound)
    assert [batches.next_batch().validate_crc() for _ in range(3)] == [True, False, True]


def test_every_private_name_is_in_hooks_and_is_checked_here():
    home = Path(hooks.__file__)
    found = {file: foreign_private_names(file) for file in home.parents[1].rglob("*.py")}
    in_hooks = found.pop(home) | found.pop(Path(faust_hooks.__file__))
    assert in_hooks == {name for _, name in each(USED) if name.startswith("_")}
    assert {file.name: names for file, names in found.items() if names} == {}
