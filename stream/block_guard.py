"""Stops a bad bundle, a bad policy or a raid from making the model block at will."""

import logging
from collections import deque

from memetag.stream import metrics

WINDOW = 1000  # posts, so that the share means the same at any load and with any number of workers

log = logging.getLogger(__name__)


class BlockGuard:
    def __init__(self, share: float) -> None:
        self._allowed = round(share * WINDOW)
        self._posts = 0
        self._blocks: deque[int] = deque()  # the places of those in the window
        metrics.BLOCK_GUARD.set_function(lambda: len(self._blocks) > self._allowed)

    def holds(self, model_blocks: bool) -> bool:
        """Call once for each post. Held blocks count too, so it holds for as long as they last."""
        self._posts += 1
        if self._blocks and self._blocks[0] <= self._posts - WINDOW:
            self._blocks.popleft()
        if model_blocks:
            self._blocks.append(self._posts)
        if held := model_blocks and len(self._blocks) > self._allowed:
            metrics.BLOCKS_HELD.inc()
            log.warning(
                "The model would block %d of the last %d posts, which is over --max-block-rate: "
                "its blocks go to review",
                *(len(self._blocks), WINDOW),
                extra={"seldom": True},
            )
        return held
