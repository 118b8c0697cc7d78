"""Features and scores in Redis. When Redis fails, everything is a miss and verdicts go on."""

import asyncio
import logging
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import lru_cache
from typing import Any, TypeVar

from redis.asyncio import Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ClusterCrossSlotError, RedisClusterException, RedisError

from memetag.models.assessment import Assessment
from memetag.models.errors import SetupError
from memetag.models.features import Features
from memetag.models.job import Outcome
from memetag.models.processes.server import LoadedBundle
from memetag.stream import metrics
from memetag.stream.inference.batching import Batcher
from memetag.stream.settings import RedisSettings

TIMEOUT_SECONDS = 1.0
# A cluster's client looks for a silent node's successor only if its own timeout comes first.
_NODE_SECONDS = TIMEOUT_SECONDS / 2
REST_SECONDS = 5.0  # after a failure, so that a dead Redis costs one timeout and not one a post
FAILURES = (RedisError, RedisClusterException, OSError)
_BATCH = 256

log = logging.getLogger(__name__)
T = TypeVar("T")
Client = Redis | RedisCluster
_Stored = dict[str, bytes | None]


class Connection:
    """To one server or to a Redis Cluster. The server says which, when it first answers."""

    def __init__(self, settings: RedisSettings) -> None:
        """Checks the URL; connects to nothing yet."""
        self._url = settings.redis_url.get_secret_value()
        # One retry, on a new connection: an idle one may have been closed by the other side.
        self._options: dict[str, Any] = {"retry": Retry(NoBackoff(), 1), "protocol": 2}
        self._client: Client | None = None
        try:
            self._server: Redis = Redis.from_url(self._url, **self._options)
            self._server.connection_pool.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, RedisError):
            raise SetupError(
                "--redis-url (or MEMETAG_REDIS_URL): give redis://[USER:PASSWORD@]HOST:PORT[/DB] "
                "or rediss://..., with the password percent-encoded."
            ) from None
        self.given = self._server.connection_pool.connection_kwargs  # the URL's parts

    async def client(self, node_seconds: float = 5) -> Client:
        """It and its commands raise FAILURES. In a cluster, a command's keys must share a slot."""
        if self._client is None:
            try:
                # Keys of two slots. Unlike INFO or CLUSTER, this needs no further right, and a
                # proxy that hides its shards passes for the one server that it acts as.
                await self._server.mget("memetag:a", "memetag:b")
                self._client = self._server
            except ClusterCrossSlotError:
                await self._server.aclose()
                self._client = self._client or self._cluster(node_seconds)
        return self._client

    def _cluster(self, node_seconds: float) -> RedisCluster:
        timeouts = {"socket_timeout": node_seconds, "socket_connect_timeout": node_seconds}
        try:
            # The URL's host stays known, for when every node has a new address.
            return RedisCluster.from_url(
                self._url, dynamic_startup_nodes=False, **self._options | timeouts
            )
        except TypeError as error:
            raise RedisClusterException(f"an option does not suit a cluster: {error}") from None

    async def aclose(self) -> None:
        await (self._client or self._server).aclose()


@asynccontextmanager
async def connected(settings: RedisSettings) -> AsyncIterator[Connection]:
    """For a command, to which a failure is an error and not a miss."""
    try:
        async with aclosing(Connection(settings)) as connection:
            yield connection
    except FAILURES as error:
        raise SetupError(f"Redis failed ({error}): check --redis-url.") from error


async def forget(settings: RedisSettings, sha256: str) -> int:
    """Delete an image's entries, for every bundle and `overlay_text`. Gives their number."""
    async with connected(settings) as connection:
        redis = await connection.client()
        names = {name async for name in redis.scan_iter(f"memetag:*:*:{sha256}*", count=10_000)}
        return await redis.delete(*names) if names else 0


class Cache:
    """A name holds a fingerprint of all that produced its value, so bundles never mix."""

    def __init__(self, connection: Connection, ttl: int) -> None:
        self._connection = connection
        self._ttl = ttl
        self._reads: Batcher[list[str], _Stored] = Batcher(_BATCH)
        self._writes: Batcher[tuple[str, Outcome, LoadedBundle], None] = Batcher(_BATCH)
        self._resting_until: float | None = None

    async def run(self) -> None:
        await self._call(lambda redis: redis.ping())  # so that a wrong address is reported at once
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._reads.serve(self._read))
            tasks.create_task(self._writes.serve(self._write))

    async def scores(self, keys: Sequence[str], bundle: LoadedBundle) -> dict[str, Assessment]:
        names = {key: _scores(key, bundle) for key in keys}
        stored = await self._reads.ask(list(names.values()))
        return {key: found for key, name in names.items() if (found := _open(name, stored, _parse))}

    async def read(self, names: Sequence[str], parse: Callable[[bytes], T]) -> dict[str, T]:
        """Those that are there and sound, in the order of `names`."""
        stored = await self._fetch(list(dict.fromkeys(names))) if names else {}
        return {name: found for name in stored if (found := _open(name, stored, parse))}

    async def get(self, key: str, bundle: LoadedBundle) -> Assessment | Features | None:
        """The most that is known of a content."""
        scores, features = _scores(key, bundle), _features(key, bundle)
        stored = await self._reads.ask([scores, features])
        return _open(scores, stored, _parse) or _open(features, stored, Features.from_bytes)

    async def put(self, key: str, outcome: Outcome, bundle: LoadedBundle) -> None:
        await self._writes.ask((key, outcome, bundle))

    async def _read(self, asked: list[list[str]]) -> list[_Stored]:
        return [await self._fetch(list({name for names in asked for name in names}))] * len(asked)

    async def _fetch(self, names: list[str]) -> _Stored:
        def read(redis: Client) -> Awaitable[Any]:
            if isinstance(redis, RedisCluster):
                return redis.mget_nonatomic(names)
            return redis.mget(names)

        values = await self._call(read)
        return dict(zip(names, values, strict=True)) if values else {}

    async def _write(self, entries: list[tuple[str, Outcome, LoadedBundle]]) -> list[None]:
        values = {}
        for key, outcome, bundle in entries:
            values[_scores(key, bundle)] = outcome.assessment.model_dump_json().encode()
            if outcome.encoded:
                values[_features(key, bundle)] = outcome.features.to_bytes()
        await self.write(values)
        return [None] * len(entries)

    async def write(self, values: Mapping[str, bytes]) -> None:
        def write(redis: Client) -> Awaitable[Any]:
            pipeline = redis.pipeline(transaction=False)
            for name, value in values.items():
                pipeline.set(name, _checksum(name, value) + value, ex=self._ttl)
            return pipeline.execute()

        await self._call(write)

    async def _call(self, command: Callable[[Client], Awaitable[Any]]) -> Any:
        """The reply, or None if Redis fails or has lately failed."""
        if self._resting_until and time.monotonic() < self._resting_until:
            return None
        try:
            with metrics.STAGE.labels("cache").time():
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    reply = await command(await self._connection.client(_NODE_SECONDS))
        except FAILURES as error:
            metrics.CACHE_ERRORS.labels("unavailable").inc()
            if not self._resting_until:
                # A pipeline's error quotes the command, and with it the words in a picture.
                cause = str(error).rpartition("caused error: ")[2] or "no answer in time"
                log.warning("Judging without the cache: check --redis-url. Redis: %s", cause)
            self._resting_until = time.monotonic() + REST_SECONDS
            return None
        if self._resting_until and time.monotonic() >= self._resting_until:
            log.info("Redis answers again")
            self._resting_until = None
        return reply


def _scores(key: str, bundle: LoadedBundle) -> str:
    return f"memetag:scores:{bundle.scores_fingerprint}:{key}"


def _features(key: str, bundle: LoadedBundle) -> str:
    return f"memetag:features:{bundle.features_fingerprint}:{key}"


@lru_cache(maxsize=1024)  # what is going round is read again and again
def _parse(value: bytes) -> Assessment:
    return Assessment.model_validate_json(value)


def _checksum(name: str, value: bytes) -> bytes:
    """It covers the name, so a sound value under the wrong key is garbage too."""
    return zlib.crc32(value, zlib.crc32(name.encode())).to_bytes(4)


def _open(name: str, stored: _Stored, parse: Callable[[bytes], T]) -> T | None:
    if (sealed := stored.get(name)) is None:
        return None
    try:
        if sealed[:4] != _checksum(name, sealed[4:]):
            raise ValueError("wrong checksum")
        return parse(sealed[4:])
    except ValueError:
        metrics.CACHE_ERRORS.labels("garbage").inc()
        return None
