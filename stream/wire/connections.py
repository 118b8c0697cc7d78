"""Shares connections between hosts, so that those which hang leave some for the others."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

_MAX_CREDIT = 32  # so many failures in a row outweigh any past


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
    """A host may hold up to `greed` times as many as are left free, so it never takes them all.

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
