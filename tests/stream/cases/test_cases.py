"""Cases, through two workers and Redis."""

import json
import uuid

import pytest
import redis
from kafka_rig import Rig, json_post, until

WORDS = "they harm every garden in our town"


@pytest.fixture(scope="module")
def rig(stack, stand_in):
    with Rig(stack, partitions=2, environment=stand_in) as rig:
        rig.worker(use_bank=False), rig.worker(use_bank=False)

        def both_judge():
            rig.judge(b"hello", partition=0), rig.judge(b"hello", partition=1)
            return all(worker.metric("memetag_verdicts_total") for worker in rig.workers)

        until(both_judge)
        yield rig


@pytest.fixture
def picture():
    return uuid.uuid4().hex


def case_of(rig, words, picture, edit="", **options):
    return rig.judge(f"{words}|{picture}|{edit}".encode(), **options)["case_id"]


def test_copies_share_a_case_on_every_worker(rig, picture):
    def saved():
        labels = {"decision": "review", "case": "joined"}
        return [worker.metric("memetag_case_verdicts_total", **labels) for worker in rig.workers]

    before, ids = saved(), [f"{picture}-{n}" for n in range(200)]
    readings = [
        WORDS,
        WORDS.replace("town", "TOWN!"),
        WORDS.replace("garden", "gardcn"),
        f"{WORDS} @me",
    ]
    for n, id in enumerate(ids):
        rig.post(id, f"{readings[n % 4]}|{picture}|{n}".encode(), partition=n // 4 % 2)
    cases = {verdict["case_id"] for verdict in rig.wait(*ids)}
    assert None not in cases and len(cases) <= 2  # each may open one in the same moment
    rises = [now - then for now, then in zip(saved(), before, strict=True)]
    assert all(rises) and sum(rises) == 200 - len(cases)


def test_different_memes_share_none(rig, picture):
    memes = [
        ("they harm", picture),
        (WORDS, picture),
        (WORDS, uuid.uuid4().hex),
        (WORDS.replace("they", "they never"), picture),
        (WORDS.replace("garden", "school"), picture),
        (WORDS.replace("garden", "zorblat"), picture),
        ("they harm nobody who pays them well", picture),
    ]
    cases = [case_of(rig, *meme) for meme in memes]
    assert len(set(cases) - {None}) == len(memes)
    assert [case_of(rig, *meme, "smaller") for meme in memes] == cases
    assert case_of(rig, "lunch is at noon", picture) is None


def test_a_post_with_more_to_look_at_is_not_hidden_in_a_memes_case(rig, picture):
    def album(*words, **fields):
        images = [json.loads(json_post(f"{each}|{picture}".encode())) for each in words]
        return rig.judge(json_post(images=images, **fields))["case_id"]

    alone, both = album(WORDS), album(WORDS, "more harm")
    assert album("fine", WORDS, caption="Look.") == alone
    assert album("more harm", WORDS) == both
    assert len({alone, both, album("more harm"), album(WORDS, caption="Harm, and harm.")}) == 4
    assert len({rig.judge(b"{")["case_id"] for _ in range(2)} - {None}) == 2


def test_losing_redis_only_splits_a_case(rig, stack, picture):
    first = case_of(rig, WORDS, picture)
    with redis.from_url(stack.redis.url) as client:
        client.mset(dict.fromkeys(client.keys("memetag:case*"), b"garbage"))
    assert case_of(rig, WORDS, picture) == first == case_of(rig, WORDS, picture, "smaller")
