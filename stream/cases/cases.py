"""Gives flagged copies of one meme the same `case_id`, on every worker, through Redis.

A case is named after the image that opened it. So without Redis, the same bytes still share a case.
"""

import asyncio
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha256

from pydantic import BaseModel

from memetag.models.bank.entry import entry_key
from memetag.models.bank.signature import Signature, compare, hash_keys, word_keys
from memetag.models.bank.text import agreement
from memetag.models.verdict import FLAGGED, Verdict
from memetag.stream import metrics
from memetag.stream.cases.findings import Finding, Kept
from memetag.stream.inference import cache
from memetag.stream.inference.cache import Cache
from memetag.stream.settings import RedisSettings

_MEMBER = "memetag:case:1:"  # and the image's sha256, by which `forget` finds it
_LOOKUP = "memetag:case-lookup:1:"
_UNDER_A_KEY = 4  # the latest images that have it
_COMPARED = 16
_LEEWAY = 0.05  # a case blocks nothing, so its pictures may be less alike than a block's copies


class _Member(BaseModel):
    case_id: str
    signature: Signature


class Cases:
    def __init__(self, stored: Cache) -> None:
        self._cache = stored
        self._one_at_a_time = asyncio.Lock()  # or copies that come together would each open one

    async def assign(self, judged: Sequence[tuple[Verdict, Kept]]) -> list[Verdict]:
        """The verdicts, each flagged one with its case. Reposts cost one round trip in all."""
        flagged = [_flagged(*each) for each in judged]
        names = [_MEMBER + key for findings in flagged for key in findings]
        known = await self._cache.read(names, _case_of)
        verdicts = []
        for (verdict, kept), findings in zip(judged, flagged, strict=True):
            if verdict.decision in FLAGGED:
                opened = False
                for key, finding in findings.items():
                    if _MEMBER + key not in known:
                        known[_MEMBER + key], is_new = await self.join(key, finding)
                        opened |= is_new
                cases = {known[_MEMBER + key] for key in findings}
                if not cases or kept.unexamined:  # no image can stand for this post
                    cases, opened = {_own(verdict)}, True
                # A post with two flagged memes is not settled by a look at either.
                case_id = _id("".join(sorted(cases))) if len(cases) > 1 else cases.pop()
                verdict = verdict.model_copy(update={"case_id": case_id})
                metrics.CASES.labels(verdict.decision, "opened" if opened else "joined").inc()
            verdicts.append(verdict)
        return verdicts

    async def join(self, key: str, finding: Finding) -> tuple[str, bool]:
        """Its case, and whether it has opened that."""
        if not (finding.found.pdq or finding.found.text):  # it failed, or has been forgotten
            return _id(key), True
        signature = Signature.of(finding.found, typed=bool(finding.overlay_text))
        lookups = _lookups(signature)
        async with self._one_at_a_time:
            listed = await self._cache.read(lookups, _keys)
            shared = Counter(other for keys in listed.values() for other in keys)
            likeliest = [_MEMBER + other for other, _ in shared.most_common(_COMPARED)]
            members = await self._cache.read([_MEMBER + key, *likeliest], _member)
            if own := members.get(_MEMBER + key):  # since this batch looked
                return own.case_id, False
            same = (m.case_id for m in members.values() if _one_meme(m.signature, signature))
            case_id = next(same, None)
            member = _Member(case_id=case_id or _id(key), signature=signature)
            values = {_MEMBER + key: member.model_dump_json()}
            for name in lookups:
                values[name] = " ".join([key, *listed.get(name, [])][:_UNDER_A_KEY])
            await self._cache.write({name: value.encode() for name, value in values.items()})
        return member.case_id, not case_id


async def forget(settings: RedisSettings, image: str) -> int:
    """Delete an image's cases, the lookups that name it, and its cache entries. Counts those."""
    async with cache.connected(settings) as connection:
        redis = await connection.client()
        names = [n.decode() async for n in redis.scan_iter(f"{_MEMBER}{image}*", count=10_000)]
        members = await Cache(connection, settings.cache_ttl).read(names, _member)
        for name, member in members.items():
            await redis.delete(name, *_lookups(member.signature))
    return await cache.forget(settings, image)


def _flagged(verdict: Verdict, kept: Kept) -> dict[str, Finding]:
    """The parts that need a look, by the key that a decision on each would have."""
    if verdict.decision not in FLAGGED:
        return {}
    parts = zip([*verdict.parts, verdict.caption], kept.findings, strict=False)
    flagged = [finding for part, finding in parts if part and part.decision in FLAGGED]
    # A link that failed is this post's alone.
    return {entry_key(f.sha256 or _own(verdict), f.overlay_text): f for f in flagged}


def _one_meme(member: Signature, posted: Signature) -> bool:
    """A copy, or one but for a phrase. A word that may have been changed makes a new case."""
    if (likeness := compare(member, posted)) != "near":
        return likeness == "copy"
    if not (member.words and posted.words):
        return not (member.words or posted.words)
    # Both ways round, or a template's fixed line would join all of its captions.
    words = {agreement(member.words, posted.words), agreement(posted.words, member.words)}
    well_read = posted.model_copy(update={"words": member.words})
    return words <= {"same", "similar"} and compare(member, well_read, leeway=_LEEWAY) == "copy"


def _lookups(signature: Signature) -> list[str]:
    if not (signature.pdq or signature.embedding):
        return []  # a caption has no copies
    return [_LOOKUP + key for key in (*word_keys(signature), *hash_keys(signature))]


def _member(value: bytes) -> _Member:
    return _Member.model_validate_json(value)


@lru_cache(maxsize=1024)  # for reposts
def _case_of(value: bytes) -> str:
    return _member(value).case_id


def _keys(value: bytes) -> list[str]:
    return value.decode().split()


def _own(verdict: Verdict) -> str:
    return _id(f"{verdict.source}\n{verdict.id}")


def _id(name: str) -> str:
    return sha256(f"case\n{name}".encode()).hexdigest()[:32]
