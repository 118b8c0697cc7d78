"""`memetag topics`."""

import typer

from memetag.cli.options import with_settings
from memetag.cli.output import stderr
from memetag.stream.kafka.clients import run
from memetag.stream.kafka.topics import create_topics, describe_topics, differences, plan
from memetag.stream.settings import KafkaSettings, LayoutSettings

topics = typer.Typer()


@topics.command()
@with_settings
def create(layout: LayoutSettings, settings: KafkaSettings) -> None:
    """Make the topics that are missing. One that exists is left alone, and its differences told."""
    created = run(settings, create_topics(settings, settings.topics, layout))
    found = run(settings, describe_topics(settings, settings.topics))
    differs = False
    for name, topic in found.items():
        print(f"{'created' if name in created else 'exists':<8} {name}: {topic}")
        if name in created:
            continue  # what the cluster refused has been logged
        for difference in differences(topic, plan(settings, name, layout)):
            differs = True
            print(f"{'differs':<8} {name}: {difference}")
    if differs:
        stderr.print(
            "Topics that exist were not changed. `memetag doctor` says which differences matter."
        )
