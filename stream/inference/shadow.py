"""A second bundle on live posts, whose decisions reach the metrics and nothing else."""

import asyncio
from collections import Counter

from memetag.models.captions import Caption
from memetag.models.job import Job, Outcome
from memetag.models.post import Content
from memetag.models.processes.server import LoadedBundle
from memetag.stream import metrics
from memetag.stream.inference.inference import Inference

_STRICTNESS = {"skip": 0, "allow": 0, "review": 1, "block": 2}


class Shadow:
    def __init__(self, inference: Inference, tasks: asyncio.TaskGroup) -> None:
        self._inference = inference
        self._tasks = tasks
        self._in_hand: Counter[str] = Counter()  # by shadow, since one that hangs never answers

    def offer(self, content: Content | Caption, outcome: Outcome, bundle: LoadedBundle) -> None:
        """Returns at once. A shadow that falls behind skips images, and delays none.

        It also skips those that it would have to decode again at a heavy post's cost.
        """
        if not (shadow := self._inference.shadow):
            return
        if not (outcome.assessment.text or bundle.scores_wordless or shadow.scores_wordless):
            return  # both skip it
        if self._in_hand[shadow.name] >= 2 * self._inference.capacity:
            metrics.SHADOW.labels("skipped").inc()
            return
        self._in_hand[shadow.name] += 1
        self._tasks.create_task(self._compare(shadow.name, content, outcome, bundle))

    async def _compare(
        self, offered_to: str, content: Content | Caption, outcome: Outcome, bundle: LoadedBundle
    ) -> None:
        job = Job(content=content, features=outcome.features, lane="light")
        answer = await self._inference.assess_in_shadow(job)
        self._in_hand[offered_to] -= 1
        if not answer or not isinstance(answer[1], Outcome):
            metrics.SHADOW.labels("skipped").inc()
            return
        shadow, theirs = answer[0], answer[1].assessment
        for name, score in theirs.scores.items():
            metrics.SHADOW_SCORE.labels(name, shadow.name).observe(score)
        ours = _STRICTNESS[bundle.judge.policy.decide(outcome.assessment)[0]]
        gap = _STRICTNESS[shadow.judge.policy.decide(theirs)[0]] - ours
        metrics.SHADOW.labels("stricter" if gap > 0 else "laxer" if gap else "agree").inc()
