"""`memetag forget`: delete what is kept of an image."""

from collections.abc import Callable
from contextlib import aclosing
from typing import Annotated

import typer

from memetag.cli.bank import key_of, key_or_file
from memetag.cli.broker import run
from memetag.cli.options import with_settings
from memetag.cli.output import printable, stderr
from memetag.models.bank.entry import PDQ_KEY, image_of
from memetag.models.errors import SetupError
from memetag.models.settings import CacheSettings
from memetag.stream.settings import BankSettings, KafkaSettings, RedisSettings


@with_settings
def forget(
    image: Annotated[
        str, typer.Argument(metavar="SHA256", help="From the image's verdict, or its file.")
    ],
    *,
    settings: KafkaSettings,
    bank: BankSettings,
    redis: RedisSettings,
    local: CacheSettings,
) -> None:
    """Delete an image from the bank, Redis and the trainer's store, and say what remains."""
    from memetag.stream.bank import commands as moderation
    from memetag.stream.bank.remains import remains
    from memetag.stream.inference import cache
    from memetag.stream.kafka import clients as kafka
    from memetag.trainer.data import database

    sha256 = image_of(key_of(key_or_file(image)))
    if sha256.startswith(PDQ_KEY):
        raise SetupError("A listed hash names no image: use `memetag bank remove`.")

    def from_bank() -> int:
        return run(settings, moderation.forget(settings, sha256, use_bank=bank.use_bank))

    async def from_cache() -> int:
        async with aclosing(cache.connect(redis)) as connection:
            return await cache.forget(connection, sha256)

    # The bank comes first: feedback that it has yet to take could put the image in the cache.
    places: dict[str, Callable[[], int]] = {
        "the bank": from_bank,
        "Redis": lambda: run(settings, from_cache()),
        f"the trainer's store in {local.cache_dir}": lambda: database.forget(
            local.cache_dir, sha256
        ),
    }
    failed = []
    for place, delete in places.items():
        try:
            print(printable(f"Deleted from {place}: {delete()}"), flush=True)
        except SetupError as error:  # one server that is down must not keep the others from it
            failed.append(place)
            stderr.print(printable(f"Not deleted from {place}. {error}"))
    if failed:
        raise SetupError(f"The image may still be in {' and '.join(failed)}: run this again.")

    topics = run(settings, kafka.describe_topics(settings, settings.topics))
    width = max(map(len, topics), default=0)
    print("Kafka cannot delete one record, so these may remain:")
    for topic, what, until in remains(settings, topics, moderation.now()):
        print(f"  {topic:<{width}}  {what}, {until}")
    print("Exported files and trained bundles are not changed.")
