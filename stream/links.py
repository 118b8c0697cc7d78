"""Downloads `image_url`. A URL may hold a signature, so messages name its host and no more."""

import asyncio
import random
import re
import string
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from tempfile import SpooledTemporaryFile
from typing import IO
from urllib.parse import quote
from weakref import WeakValueDictionary

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from memetag.models.errors import BadPost
from memetag.models.post import check_size
from memetag.stream import metrics
from memetag.stream.records import Trail
from memetag.stream.settings import LinkSettings

MAX_REDIRECTS = 5
MAX_BACKOFF_SECONDS = 30
# A link that hangs holds a connection that other posts need. So a first try waits only briefly
# for an answer, and patience is left to the retries, which have connections of their own.
FIRST_ANSWER_SECONDS = 1
_IN_MEMORY_BYTES = 256 * 2**10
_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_PASSING = frozenset({408, 425, 429, *range(500, 600)})
_HOST = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63}){0,15}|[0-9a-f:.]{2,45}")


class Unavailable(Exception):
    """A failure that may pass."""


class AllowList:
    def __init__(self, hosts: Sequence[str]) -> None:
        self._hosts = hosts

    def check(self, link: str, base: URL | None = None) -> URL:
        """The URL to request. The very object that is checked here is the one that is fetched."""
        try:
            # Otherwise as written: changing an escape would break a presigned URL's signature.
            url = URL(quote(link.strip(), safe=string.punctuation, errors="replace"), encoded=True)
            url = base.join(url) if base else url
            host, port = (url.raw_host or "").lower(), url.port
        except (ValueError, IndexError):
            raise BadPost("invalid_url", "image_url is not a valid URL.") from None
        if url.scheme not in ("http", "https") or not _HOST.fullmatch(host):
            raise BadPost("invalid_url", "image_url must be an http or https URL with a host.")
        name = f"[{host}]" if ":" in host else host
        for listed in self._hosts:
            for given in (name, f"{name}:{port}"):
                if given.endswith(listed[1:]) if listed[0] == "*" else given == listed:
                    return url
        raise BadPost("url_not_allowed", f"{name}:{port} is not listed in --url-hosts.")


class Links:
    def __init__(self, settings: LinkSettings) -> None:
        self._settings = settings
        self._listed = AllowList(settings.url_hosts)
        for_retries = max(1, settings.url_connections // 4)
        self._per_host = max(1, settings.url_connections - for_retries)
        self._hosts: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._first_tries = asyncio.Semaphore(settings.url_connections)
        self._retries = asyncio.Semaphore(for_retries)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, limit_per_host=settings.url_connections),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": "memetag", "Accept-Encoding": "identity"},
            timeout=aiohttp.ClientTimeout(),
        )

    async def close(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def download(self, link: str, *, first_try: bool) -> AsyncIterator[IO[bytes]]:
        """Yields the image as a file, positioned at its end. Raises `BadPost` or `Unavailable`.

        A large image waits on disk, and counts against the limits until the block ends.
        """
        url = self._listed.check(link)
        async with self._turn(url, first_try):
            with SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
                with metrics.STAGE.labels("download").time():
                    await self._save(url, file, first_try)
                yield file

    def postpone(self, trail: Trail, failure: Unavailable) -> Trail:
        """The trail for the next try. Raises `BadPost` when there is to be none."""
        now = time.time()
        since, failures = trail.failing_since or now, trail.failures + 1
        if now - since > self._settings.url_retry_seconds:
            raise BadPost("url_unavailable", f"{failure}; given up after {failures} tries.")
        wait = min(2 ** min(failures, 10), MAX_BACKOFF_SECONDS) * random.uniform(0.5, 1)
        metrics.RETRIES.inc()
        return trail.model_copy(
            update={"failures": failures, "failing_since": since, "due": now + wait}
        )

    @asynccontextmanager
    async def _turn(self, url: URL, first_try: bool) -> AsyncIterator[None]:
        if first_try:
            # Taken before the clock starts, so that waiting in line never counts as a timeout.
            name = f"{url.raw_host}:{url.port}".lower()
            host = self._hosts.setdefault(name, asyncio.Semaphore(self._per_host))
            async with host, self._first_tries:
                yield
        else:
            async with self._retries:
                yield

    async def _save(self, url: URL, file: IO[bytes], first_try: bool) -> None:
        seconds = self._settings.url_timeout
        try:
            async with asyncio.timeout(seconds):
                async with asyncio.timeout(FIRST_ANSWER_SECONDS if first_try else None):
                    response = await self._follow(url)
                async with response:
                    _check_status(response)
                    check_size(response.content_length or 0)
                    async for chunk in response.content.iter_chunked(2**16):
                        check_size(file.tell() + len(chunk))
                        file.write(chunk)
        except TimeoutError:
            raise Unavailable(f"{url.raw_host} did not answer in time") from None
        except (aiohttp.ClientError, HttpProcessingError) as error:
            raise Unavailable(f"{url.raw_host} failed with {type(error).__name__}") from None
        except OSError as error:
            raise Unavailable(f"The temporary directory failed ({error.strerror})") from None
        except ValueError:  # such as a user name that HTTP cannot carry
            raise BadPost("invalid_url", "image_url is not a valid URL.") from None

    async def _follow(self, url: URL) -> aiohttp.ClientResponse:
        for _ in range(MAX_REDIRECTS + 1):
            response = await self._session.get(url, allow_redirects=False)
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                return response
            response.release()
            url = self._listed.check(response.headers["Location"], url)
        raise BadPost("url_rejected", f"image_url redirects over {MAX_REDIRECTS} times.")


def _check_status(response: aiohttp.ClientResponse) -> None:
    answer = f"{response.url.raw_host} answered HTTP {response.status}"
    if response.status in _PASSING:
        raise Unavailable(answer)
    if response.status not in (200, 203):
        raise BadPost("url_rejected", f"{answer}.")
