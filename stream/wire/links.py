"""Downloads `image_url`. A URL may hold a signature, so messages name its host and no more."""

import asyncio
import random
import re
import string
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from tempfile import SpooledTemporaryFile
from typing import IO
from urllib.parse import quote
from weakref import WeakValueDictionary

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from memetag.models.errors import BadPost
from memetag.models.images.truncation import is_cut_short
from memetag.models.post import check_size
from memetag.stream import metrics
from memetag.stream.settings import LinkSettings
from memetag.stream.wire.records import History

MAX_REDIRECTS = 5
MAX_BACKOFF_SECONDS = 30
# A link that hangs holds a connection that other posts need. So a first try waits only briefly
# for each step: the answer, then so many bytes of it. Patience is left to the retries, which have
# connections of their own.
FIRST_STEP_SECONDS = 1
_STEP_BYTES = 2**16
# A link in line is a record in hand. Past these, a failing host's links wait in the retry topic,
# so that the worker can go on fetching posts and other hosts' retries.
_FIRST_TRIES_IN_LINE, _RETRIES_IN_LINE = 64, 2048
CUT_SHORT, CROWDED = "cut_short", "crowded"
_CUT_RETRIES = 2
_MAX_CREDIT = 32  # so many failures in a row outweigh any past
_IN_MEMORY_BYTES = 256 * 2**10
_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_PASSING = frozenset({408, 425, 429, *range(500, 600)})
_HOST = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63}){0,15}|[0-9a-f:.]{2,45}")


class Unavailable(Exception):
    """A failure that may pass. `code` is for one that the next try must know of."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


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
        # Of one host's connections, three quarters are for first tries and a quarter for retries.
        most = settings.url_connections
        self._first_tries = Connections(most, greed=3, places=_FIRST_TRIES_IN_LINE)
        self._retries = Connections(2 * max(1, most // 4), greed=1, places=_RETRIES_IN_LINE)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, limit_per_host=most),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": "memetag", "Accept-Encoding": "identity"},
            timeout=aiohttp.ClientTimeout(),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def download(
        self, link: str, history: History, wait_for_memory: Callable[[int], Awaitable[None]]
    ) -> tuple[bytes, bool]:
        """The image, and whether it is cut short. Raises `BadPost` or `Unavailable`.

        While it waits for memory, a large image stays on disk and keeps its connection.
        """
        url = self._listed.check(link)
        first_try = not history.failures or history.code == CROWDED
        connections = self._first_tries if first_try else self._retries
        try:
            # Taken before the clock starts, so that waiting in line never counts as a timeout.
            async with connections.take(f"{url.raw_host}:{url.port}".lower()) as host:
                with SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
                    with metrics.STAGE.labels("download").time(), host.trying(Unavailable):
                        broke_off = await self._save(url, file, first_try)
                        cut_short = self._is_cut_short(url, file, history, broke_off)
                    await wait_for_memory(file.tell())
                    file.seek(0)
                    return file.read(), cut_short
        except Crowded:
            raise Unavailable(f"{url.raw_host} has too many links waiting", CROWDED) from None
        except Unavailable as failure:
            if self._overdue(history):
                gave_up = f"{failure}; given up after {history.failures + 1} tries."
                raise BadPost("url_unavailable", gave_up) from None
            raise

    def _overdue(self, history: History) -> bool:
        now = time.time()
        return now - (history.failing_since or now) > self._settings.url_retry_seconds

    def _is_cut_short(self, url: URL, file: IO[bytes], history: History, broke_off: bool) -> bool:
        """HTTP cannot always tell that a download was cut short, so the image is asked too."""
        file.seek(0)
        if not (is_cut_short(file.read()) or broke_off):
            return False
        # It may be stored so. Viewers show what there is of it, so it must be judged soon.
        stored_so = not broke_off and history.code == CUT_SHORT and history.failures >= _CUT_RETRIES
        if stored_so or (self._overdue(history) and file.tell()):
            return True
        raise Unavailable(f"{url.raw_host} sent an incomplete answer", CUT_SHORT)

    async def _save(self, url: URL, file: IO[bytes], first_try: bool) -> bool:
        """Whether the answer broke off, or did not end where it had announced."""
        try:
            async with asyncio.timeout(self._settings.url_timeout), asyncio.timeout(None) as step:

                def take_a_step() -> None:
                    if first_try and not step.expired():
                        step.reschedule(asyncio.get_running_loop().time() + FIRST_STEP_SECONDS)

                take_a_step()
                async with await self._follow(url) as response:
                    _check_status(response)
                    check_size(response.content_length or 0)
                    take_a_step()
                    async for chunk in response.content.iter_chunked(_STEP_BYTES):
                        check_size(file.tell() + len(chunk))
                        file.write(chunk)
                        if file.tell() % _STEP_BYTES < len(chunk):
                            take_a_step()
        # Bytes past a Content-Length look like a second, broken answer, and aiohttp may drop both.
        except (aiohttp.ClientPayloadError, aiohttp.ClientResponseError, HttpProcessingError):
            return True
        except TimeoutError:
            raise Unavailable(f"{url.raw_host} did not answer in time") from None
        except aiohttp.ClientError as error:
            raise Unavailable(f"{url.raw_host} failed with {type(error).__name__}") from None
        except OSError as error:
            raise Unavailable(f"The temporary directory failed ({error.strerror})") from None
        except ValueError:  # such as a user name that HTTP cannot carry
            raise BadPost("invalid_url", "image_url is not a valid URL.") from None
        return False

    async def _follow(self, url: URL) -> aiohttp.ClientResponse:
        for _ in range(MAX_REDIRECTS + 1):
            response = await self._session.get(url, allow_redirects=False)
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                return response
            response.release()
            url = self._listed.check(response.headers["Location"], url)
        raise BadPost("url_rejected", f"image_url redirects over {MAX_REDIRECTS} times.")


def postponed(history: History) -> History:
    """The history for the next try."""
    now, failures = time.time(), history.failures + 1
    wait = min(2 ** min(failures, 10), MAX_BACKOFF_SECONDS) * random.uniform(0.5, 1)
    metrics.RETRIES.inc()
    retry = {"failures": failures, "failing_since": history.failing_since or now, "due": now + wait}
    return history.model_copy(update=retry)


def _check_status(response: aiohttp.ClientResponse) -> None:
    answer = f"{response.url.raw_host} answered HTTP {response.status}"
    if response.status in _PASSING:
        raise Unavailable(answer)
    if response.status not in (200, 203):
        raise BadPost("url_rejected", f"{answer}.")


class Crowded(Exception):
    """The host has no credit, and no more of its links may wait."""


@dataclass(eq=False)
class Host:
    """Lasts for as long as one of its links has a connection or waits for one."""

    held: int = 0
    credit: int = 0  # above 0 while most of its downloads succeed
    line: deque[asyncio.Future[None]] = field(default_factory=deque)

    @contextmanager
    def trying(self, failure: type[Exception]) -> Iterator[None]:
        try:
            yield
        except failure:
            self.credit = max(self.credit - 1, 0)
            raise
        self.credit = min(self.credit + 1, _MAX_CREDIT)


class Connections:
    """Shared between hosts, so that those which hang leave some for the others.

    A host may hold up to `greed` times as many as are left free, so it never takes them all.
    Hosts with no credit, which are failing or have yet to deliver, share `places` in the line.
    """

    def __init__(self, total: int, *, greed: int, places: int) -> None:
        self._free = total
        self._greed = greed
        self._places = places
        self._hosts: WeakValueDictionary[str, Host] = WeakValueDictionary()
        self._waiting: dict[Host, None] = {}  # in order of arrival

    @asynccontextmanager
    async def take(self, name: str) -> AsyncIterator[Host]:
        host = self._hosts.setdefault(name, Host())
        if host.line or not self._may_take(host):
            await self._wait(host)
        else:
            self._give(host)
        try:
            yield host
        finally:
            self._take_back(host)

    def _may_take(self, host: Host) -> bool:
        return host.held < self._greed * self._free

    def _give(self, host: Host) -> None:
        host.held += 1
        self._free -= 1

    async def _wait(self, host: Host) -> None:
        if not host.credit and (len(host.line) + 1) * len(self._waiting) > self._places:
            raise Crowded
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        host.line.append(turn)
        self._waiting[host] = None
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # its turn had just come
                self._take_back(host)
            raise

    def _take_back(self, host: Host) -> None:
        host.held -= 1
        self._free += 1
        while self._waiting:
            # Of equals the newest, since those before it may be a crowd of hosts that all hang.
            host = min(reversed(self._waiting), key=lambda host: host.held)
            if not self._may_take(host):
                return
            turn = host.line.popleft()
            if not host.line:
                del self._waiting[host]
            if not turn.cancelled():
                self._give(host)
                turn.set_result(None)
