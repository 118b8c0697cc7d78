"""The work and the memory that one post may cost.

Work is estimated from sizes, in seconds of one recent x86 core, and never read from a clock. So a
post gets the same verdict on every machine and under any load. `benchmarks/heavy_posts.py` compares
the estimates with real CPU time.
"""

import math
import threading
from dataclasses import dataclass, field

from memetag.models.errors import BadPost

READING_SECONDS = 9.0  # from a post's bytes to its words and the vectors of its pictures
TEXT_SECONDS = 3.0  # for each text encoder
DETECTOR_SECONDS = 1.5  # for each detector
# A post that needs more than either of these is heavy.
LIGHT_SECONDS, LIGHT_MEMORY = 1.5, 320 * 2**20
LIGHT_TEXT_SECONDS = LIGHT_SECONDS / 2  # a text is encoded twice: in windows and in sentences
# What all heavy posts in a process may hold together. One that needs more is decoded alone.
HEAVY_MEMORY = 1024 * 2**20

_free_megabytes = threading.Semaphore(HEAVY_MEMORY >> 20)
_in_turn = threading.Lock()  # so that small requests do not keep overtaking a large one


class Heavy(BadPost):
    """Raised only under a `light` budget: the caller must judge the post in the heavy lane."""

    def __init__(self, memory: int) -> None:
        super().__init__("heavy", "The post needs too much work or memory for the light lane.")
        self.args = (memory,)  # for pickle
        self.memory = min(memory, HEAVY_MEMORY)


@dataclass(kw_only=True)
class Budget:
    seconds: float = READING_SECONDS
    light: bool = False  # raise Heavy before the post costs more than a light one may
    light_seconds: float = LIGHT_SECONDS
    spent: float = 0
    memory: int = 0  # the most bytes that decoding has needed
    unexamined: set[str] = field(default_factory=set)
    _megabytes_held: int = 0

    @property
    def left(self) -> float:
        return self.seconds - self.spent

    def expect(self, seconds: float) -> None:
        """Announce work, so that a heavy post leaves the light lane before it is begun."""
        if self.light and (self.spent + seconds > self.light_seconds or self.memory > LIGHT_MEMORY):
            raise Heavy(self.memory)

    def spend(self, seconds: float) -> None:
        """For work that is done in any case."""
        self.expect(seconds)
        self.spent += seconds

    def afford(self, seconds: float, name: str, *, keep: float = 0) -> bool:
        """Spend, if `keep` seconds then remain. Otherwise add `name` to `unexamined`."""
        if seconds > self.left - keep:
            self.unexamined.add(name)
            return False
        self.spend(seconds)
        return True

    def hold(self, memory: int) -> None:
        """Wait until decoding may use this many bytes. A light post never waits."""
        self.memory = max(self.memory, memory)
        self.expect(0)
        megabytes = math.ceil(min(memory, HEAVY_MEMORY) / 2**20)
        if memory > LIGHT_MEMORY and megabytes > self._megabytes_held:
            self.release()  # or two posts that both grow would wait for each other
            with _in_turn:
                for _ in range(megabytes):
                    _free_megabytes.acquire()
            self._megabytes_held = megabytes

    def release(self) -> None:
        if self._megabytes_held:
            _free_megabytes.release(self._megabytes_held)
        self._megabytes_held = 0
