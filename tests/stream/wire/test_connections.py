import asyncio
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from memetag.stream.wire.links import Connections, Crowded


class Hanging:
    """Downloads that keep their connection until they are cancelled."""

    def __init__(self, connections):
        self.connections, self.held, self.turned_away, self.tasks = connections, Counter(), 0, []

    async def start(self, *hosts):
        self.tasks += [asyncio.create_task(self._hang(host)) for host in hosts]
        await asyncio.sleep(0)

    async def _hang(self, host):
        try:
            async with self.connections.take(host):
                self.held[host] += 1
                try:
                    await asyncio.Event().wait()
                finally:
                    self.held[host] -= 1
        except Crowded:
            self.turned_away += 1


def test_hosts_that_hang_leave_connections_and_keep_a_short_line():
    async def main():
        links = Hanging(Connections(128, greed=1, places=64))
        await links.start(*[f"bad-{n % 20}" for n in range(1500)])
        assert 1500 - links.turned_away - links.held.total() <= 64
        await links.start("good")
        assert links.held["good"] == 1

    asyncio.run(main())


def test_a_host_that_delivers_may_have_a_long_line():
    async def main():
        links = Hanging(Connections(4, greed=3, places=2))
        await links.start("host")
        async with links.connections.take("host") as host:
            with host.trying(OSError):
                pass
        await links.start(*["host"] * 100)
        assert (links.held["host"], links.turned_away) == (3, 0)

    asyncio.run(main())


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.sampled_from("abc") | st.lists(st.integers(0, 30), max_size=4), max_size=40))
def test_no_connection_is_lost_or_made_up_whatever_is_cancelled(steps):
    async def main():
        links = Hanging(Connections(4, greed=3, places=100))
        for step in steps:
            if isinstance(step, str):
                await links.start(step, step)
            elif links.tasks:
                for n in step:
                    links.tasks[n % len(links.tasks)].cancel()
                    await asyncio.sleep(0)
            assert links.held.total() <= 4
        for task in links.tasks:
            task.cancel()
        await asyncio.gather(*links.tasks, return_exceptions=True)
        await links.start(*"wxyz!")
        assert +links.held == Counter("wxyz")

    asyncio.run(main())
