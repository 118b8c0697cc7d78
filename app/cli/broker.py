"""Runs a command's work against Kafka."""

from collections.abc import Coroutine
from typing import TypeVar

from memetag.stream.settings import KafkaSettings

T = TypeVar("T")


def run(settings: KafkaSettings, work: Coroutine[None, None, T]) -> T:
    import asyncio

    from memetag.stream import logs
    from memetag.stream.kafka import clients as kafka

    logs.quieten()
    with kafka.explained(settings):
        return asyncio.run(work)
