"""What second opinions would add, and cost, for each share of memes that could be sent."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from pydantic import BaseModel

from memetag.models.errors import SetupError
from memetag.models.opinion.adviser import ADVICE, Adviser
from memetag.models.opinion.doubts import (
    FLAGGED_ALREADY,
    Question,
    always_asked,
    doubt,
    is_meme,
    key_of,
)
from memetag.models.opinion.endpoint import in_background
from memetag.models.opinion.local import shrink
from memetag.models.opinion.opinions import Opinion, counted
from memetag.models.settings import ModelSettings
from memetag.trainer.data.database import FeatureStore
from memetag.trainer.data.samples import Progress, content_of
from memetag.trainer.evaluate.evaluation import Judged

SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


class Share(BaseModel):
    """The last three are null for a share that is over the one that was asked about."""

    share: float | None  # null is with no endpoint
    requests: int
    requests_per_10_000_posts: float
    reached: float  # of the harmful rows, those flagged or sent: the most that recall can be
    recall: float | None = None
    false_positive_rate: float | None = None
    unanswered: int | None = None

    def cells(self) -> list[str]:
        rates = (self.reached, self.recall, self.false_positive_rate)
        return [
            "off" if self.share is None else f"{100 * self.share:g}%",
            str(self.requests),
            f"{self.requests_per_10_000_posts:.0f}",
            *("-" if rate is None else f"{rate:.3f}" for rate in rates),
            "-" if self.unanswered is None else str(self.unanswered),
        ]


def by_share(
    judged: Sequence[Judged], settings: ModelSettings, prevalence: float | None, progress: Progress
) -> list[Share]:
    """Empty unless there are harmful and harmless images. Only the settings' share is sent."""
    rows = [row for row in judged if row.sample and row.example.harmful is not None]
    harmful = {at for at, row in enumerate(rows) if row.example.harmful}
    harmless = set(range(len(rows))) - harmful
    if not (harmful and harmless):
        return []
    prevalence = prevalence or len(harmful) / len(rows)
    chosen = settings.second_opinion_share
    opinions: Mapping[int, Opinion] = {}
    if settings.second_opinion_url:
        asked = sorted(sent(rows, chosen))
        with progress("Second opinions", len(asked)) as advance:
            answers = in_background(_ask([rows[at] for at in asked], settings, advance)).result()
        opinions = dict(zip(asked, answers, strict=True))
    first = {at for at, row in enumerate(rows) if row.flagged}

    def measured(share: float | None) -> Share:
        some = set() if share is None else sent(rows, share)
        rates = [len(some & side) / len(side) for side in (harmful, harmless)]
        found = Share(
            share=share,
            requests=len({_question(rows[at]).key for at in some}),
            requests_per_10_000_posts=1e4 * (prevalence * rates[0] + (1 - prevalence) * rates[1]),
            reached=len((first | some) & harmful) / len(harmful),
        )
        if some <= opinions.keys():
            flagged = (first - some) | {at for at in some if _flags(rows[at], opinions[at])}
            found.recall = len(flagged & harmful) / len(harmful)
            found.false_positive_rate = len(flagged & harmless) / len(harmless)
            found.unanswered = sum(not opinions[at].answer for at in some)
        return found

    return [measured(share) for share in (None, *sorted({*SHARES, chosen}))]


def sent(rows: Sequence[Judged], share: float) -> set[int]:
    """By position. The band is set on the harmless memes, as nearly all of a platform's are."""
    ranks = {
        at: (doubt(row.judge.policy, row.assessment), row.sample.sha256)
        for at, row in enumerate(rows)
        if row.sample and is_meme(row.assessment)
    }
    harmless = sorted((r for at, r in ranks.items() if rows[at].example.harmful is False))
    left_out = len(harmless) - round(share * len(harmless))
    edge = max(harmless[left_out - 1 : left_out], default=(FLAGGED_ALREADY, ""))
    band = {at for at, rank in ranks.items() if share and rank > edge and not rows[at].flagged}
    open_rows = ((at, row) for at, row in enumerate(rows) if row.sample and row.decision != "block")
    return band | {at for at, row in open_rows if always_asked(row.assessment, row.judge.policy)}


def _flags(row: Judged, opinion: Opinion) -> bool:
    if opinion.answer:
        row = replace(row, assessment=counted(row.assessment, opinion.answer, row.judge.policy))
    return row.flagged


def _question(row: Judged) -> Question:
    assert row.sample
    words, caption = row.sample.features.text, row.example.caption or ""
    key = key_of(row.sample.sha256, words, caption)
    return Question(
        at=0, has_picture=True, words=words, caption=caption, key=key, meme=key, wanted=True
    )


async def _ask(
    rows: Sequence[Judged], settings: ModelSettings, advance: Callable[[], None]
) -> list[Opinion]:
    answers = _Stored(FeatureStore(settings.cache_dir))
    hasty, patient = (Adviser(settings, answers, shrink, patient=p) for p in (False, True))
    in_hand = asyncio.Semaphore(settings.second_opinion_connections)

    async def ask(adviser: Adviser, row: Judged) -> Opinion:
        assert row.sample
        async with in_hand:
            begun = await adviser.begin([_question(row)], [content_of(row.sample.example).image])
            return await begun[0]

    async def finish(row: Judged) -> Opinion:
        opinion = await ask(patient, row)
        advance()
        return opinion

    # One question with no second try, so that a wrong address ends the run at once.
    stored = await hasty.stored([_question(row).key for row in rows])
    new = next((row for row in rows if _question(row).key not in stored), None)
    if new and (await ask(hasty, new)).status in ("timeout", "unavailable"):
        raise SetupError(f"The second opinion's endpoint failed ({hasty.last_failure}): {ADVICE}.")
    return await asyncio.gather(*map(finish, rows))


class _Stored:
    """Beside the descriptions of the same image, so that forgetting it forgets both."""

    def __init__(self, store: FeatureStore) -> None:
        self._store = store

    async def opinions(self, asker: str, keys: Sequence[str]) -> dict[str, Opinion]:
        found = {}
        for key in keys:
            with suppress(ValueError):  # missing or damaged
                text = self._store.description(*_row(asker, key))
                found[key] = Opinion.model_validate_json(text or "")
        return found

    async def put_opinion(self, asker: str, key: str, opinion: Opinion) -> None:
        self._store.keep_description(*_row(asker, key), opinion.model_dump_json())


def _row(asker: str, key: str) -> tuple[str, str]:
    sha256, _, words = key.partition("-")
    return sha256, f"opinion:{asker}:{words}"
