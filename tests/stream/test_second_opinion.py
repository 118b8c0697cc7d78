"""Second opinions on the path of a post."""

import asyncio
import gc
import hashlib
import threading
import weakref

import pytest
from kafka_rig import WebServer, json_post, plain_picture
from kafka_rig import until as eventually
from opinion_rig import Asked, Endpoint, by_words

from memetag.models.post import Content
from memetag.stream import second_opinion
from memetag.stream.inference.cache import forget
from memetag.stream.settings import WorkerSettings
from memetag.stream.tools import doctor

from .in_process import rise, running, until

HARMFUL = json_post(plain_picture(), overlay_text="harm")  # flagged, and so never asked about


def meme(words, shade=1, **fields):
    return json_post(plain_picture(shade), overlay_text=words, **fields)


def in_worker(scenario, answer=by_words, **given):
    async def run(endpoint):
        async with running(**endpoint.settings, **{"second_opinion_share": 1, **given}) as worker:
            await scenario(worker, endpoint)

    with Endpoint(answer) as endpoint:
        asyncio.run(run(endpoint))


def statuses(verdicts):
    return [v["second_opinion"] and v["second_opinion"]["status"] for v in verdicts]


def test_an_opinion_flags_a_meme_and_its_reposts_until_a_moderator_decides():
    async def scenario(worker, endpoint):
        answered = rise("memetag_second_opinions_total", status="answered")
        flags = rise("memetag_second_opinion_flags_total")
        requests = rise("memetag_second_opinion_seconds_count")
        coded, kind, harmful = await worker.judge(meme("coded"), meme("kind"), HARMFUL)
        assert (coded["decision"], coded["reasons"]) == ("review", ["second_opinion"])
        assert coded["second_opinion"] == {
            "status": "answered",
            "category": "hate",
            "model": "seer",
        }
        assert (coded["explanation"], coded["scores"]["second_opinion"]) == ("It is so.", 0.95)
        assert (kind["decision"], kind["scores"]["second_opinion"]) == ("allow", 0.05)
        assert (harmful["second_opinion"], harmful["scores"]["second_opinion"]) == (None, None)
        reposts = [*await worker.judge(*[meme("coded")] * 3), *await worker.judge(meme("coded"))]
        assert {(v["decision"], v["explanation"]) for v in reposts} == {("review", "It is so.")}
        assert (len(endpoint.asked), requests(), answered(), flags()) == (2, 2, 6, 5)

        await worker.decide(**coded | {"decision": "allow"})
        (cleared,) = await worker.judge(meme("coded"))
        assert (cleared["decision"], cleared["second_opinion"]) == ("allow", None)

    in_worker(scenario)


def test_each_linked_part_is_shown_with_the_caption():
    async def scenario(worker, endpoint):
        links = [
            {"image_url": f"http://{web.host}/{n}", "overlay_text": words}
            for n, words in enumerate(["kind", "coded"])
        ]
        (verdict,) = await worker.judge(json_post(images=links, caption="look"))
        assert (verdict["part"], statuses(verdict["parts"])) == (1, ["answered"] * 2)
        assert {asked.post["caption"] for asked in endpoint.asked} == {"look"}
        assert len({asked.jpeg for asked in endpoint.asked}) == 2

    with WebServer(lambda r: r.reply(200, plain_picture(200 * int(r.path[1:])))) as web:
        in_worker(scenario, url_hosts=web.host)


@pytest.mark.parametrize("reposts", [False, True])
def test_a_waiting_post_holds_only_its_commit(reposts, monkeypatch):
    release = threading.Event()

    async def scenario(worker, endpoint):
        for shade in range(2 * reposts):
            await worker.posts.assessor.assess(
                Content(image=plain_picture(shade), overlay_text="coded")
            )
        # More than there are slots.
        records = [worker.record(meme("coded", shade=n % 2)) for n in range(100)]
        held = [weakref.ref(record) for record in records]
        await worker.deliver(*records)
        del records
        await until(lambda: len(endpoint.asked) == 2 and not worker.ledger.open_records.total())
        await worker.deliver(worker.record(HARMFUL))
        await until(worker.verdicts)
        gc.collect()
        assert not any(record() for record in held)
        assert (len(worker.verdicts()), worker.ledger.uncommitted) == (1, {})
        release.set()
        await until(lambda: not worker.ledger.unfinished())
        assert statuses(worker.verdicts()) == [None] + ["answered"] * 100
        assert (worker.ledger.open_records.total(), len(endpoint.asked)) == (0, 2)
        # With the cap used up, only the stored answers can serve these.
        later = await worker.judge(meme("coded", shade=0), meme("coded"))
        assert statuses(later) == ["answered"] * 2

    monkeypatch.setattr(second_opinion, "_LOOKUP_SECONDS", 3600)
    limits = {"second_opinion_timeout": 120, "second_opinion_per_minute": 2}
    in_worker(scenario, lambda a: release.wait() and by_words(a), **limits)


def test_only_so_many_posts_wait_and_a_drain_waits_for_none(monkeypatch):
    monkeypatch.setattr(second_opinion, "WAITING_BYTES", 60_000)

    async def scenario(worker, endpoint):
        await worker.deliver(*(worker.record(meme("coded")) for _ in range(10)))
        await until(lambda: endpoint.asked and len(worker.verdicts()) == 7)
        worker.ledger.close()
        await worker.posts.drain()
        assert statuses(worker.verdicts()) == ["busy"] * 7 + ["interrupted"] * 3
        assert not worker.ledger.unfinished()

    in_worker(scenario, Asked.hang, second_opinion_timeout=120)


@pytest.mark.slow
def test_through_kafka_a_hang_ends_at_the_deadline_and_forget_reaches_an_answer(rig):
    def answer(asked):
        asked.hang() if asked.post["words_in_picture"] == "hangs" else by_words(asked)

    with Endpoint(answer) as endpoint:
        options = {"share": 1, "timeout": 5, "key": "sk-hunter2"}
        given = endpoint.settings | {f"second_opinion_{k}": v for k, v in options.items()}
        worker = rig.worker(**given, log_level="debug").ready()
        rig.post("late", meme("hangs"), partition=0)
        rig.post("next", HARMFUL, partition=0)
        late, _ = rig.wait("late", "next")
        assert list(rig.verdicts()) == ["next", "late"]
        assert (late["decision"], late["explanation"], *statuses([late])) == (
            "allow",
            None,
            "timeout",
        )
        eventually(lambda: rig.committed()[0] == 2)

        image = plain_picture() + rig.group.encode()
        post, before = json_post(image, overlay_text="coded"), len(endpoint.asked)
        assert [rig.judge(post)["decision"] for _ in range(2)] == ["review"] * 2
        assert len(endpoint.asked) == before + 1
        settings = WorkerSettings(redis_url=rig.stack.redis.url)
        asyncio.run(forget(settings, hashlib.sha256(image).hexdigest()))
        rig.judge(post)
        assert len(endpoint.asked) == before + 2
    assert endpoint.asked[-1].headers["Authorization"] == "Bearer sk-hunter2"
    assert "A second opinion failed: no answer in 5 s" in worker.log
    assert "hunter2" not in worker.log


@pytest.mark.parametrize(
    ("answer", "level", "text"),
    [
        (by_words, "ok", "a harmless sample a chance of 0.05"),
        (lambda asked: asked.opine(0.9), "warning", "a chance of 0.9"),
        (lambda asked: asked.reply(401, b"sk-hunter2"), "fault", "(status 401)"),
        (lambda asked: asked.say("Hello!"), "fault", "not the JSON that was asked for"),
    ],
)
def test_the_doctor_tries_the_endpoint(stack, answer, level, text):
    with Endpoint(answer) as endpoint:
        servers = {"brokers": stack.kafka.address, "redis_url": stack.redis.url}
        settings = WorkerSettings(**servers, **endpoint.settings, second_opinion_key="sk-hunter2")
        remark = next(r for r in doctor.examine(settings, None) if r[1] == "opinion")
    assert remark[0] == level
    assert text in remark[2]
    assert "hunter2" not in remark[2]
