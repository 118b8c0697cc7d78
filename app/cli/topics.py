"""`memetag topics`."""

import asyncio

import typer

from memetag.cli.options import with_settings
from memetag.cli.output import stderr
from memetag.stream.kafka.topics import LayoutSettings, differences, plan
from memetag.stream.settings import KafkaSettings

topics = typer.Typer()


@topics.command()
@with_settings
def create(layout: LayoutSettings, settings: KafkaSettings) -> None:
    """Make the topics that are missing. One that exists is left alone, and its differences told."""
    from memetag.stream import logs
    from memetag.stream.kafka import clients as kafka

    logs.quieten()
    with kafka.explained(settings):
        created = asyncio.run(kafka.create_topics(settings, settings.topics, layout))
        found = asyncio.run(kafka.describe_topics(settings, settings.topics))
    differs = False
    for name, topic in found.items():
        print(f"{'created' if name in created else 'exists':<8} {name}: {topic}")
        for difference in differences(topic, plan(settings, name, layout)):
            differs = True
            print(f"{'differs':<8} {name}: {difference}")
    if differs:
        stderr.print(
            "Topics that exist were not changed. `memetag doctor` says which differences matter."
        )
