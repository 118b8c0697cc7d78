"""Posts with several parts and a caption, in this process and with no server."""

import asyncio
import base64
from collections import Counter
from dataclasses import replace
from hashlib import sha256

import pytest
from kafka_rig import json_post

from memetag.models.errors import BadPost
from memetag.models.post import MAX_IMAGE_BYTES, MAX_PARTS
from memetag.stream import parts
from memetag.stream.wire import links
from memetag.stream.wire.records import History

from .in_process import rise, running, until
from .test_agents import POSTS, decisions, in_a_loop

DOWN = links.Unavailable("cdn.invalid answered HTTP 503")
GONE = BadPost("url_rejected", "cdn.invalid answered HTTP 404.")


def post(*images, **fields):
    """Bytes are sent inline, and text is the name of a link."""
    listed = [
        {"image_base64": base64.b64encode(image).decode()}
        if isinstance(image, bytes)
        else {"image_url": f"http://cdn.invalid/{image}"}
        for image in images
    ]
    return json_post(images=listed, **fields)


def of_parts(verdict):
    return decisions(verdict["parts"])


class Host(dict):
    """What each link gives: bytes, an error, or None for silence."""

    def __init__(self):
        self.asked = Counter()


@pytest.fixture
def host(monkeypatch):
    host = Host()

    async def save(self, url, file, first_try):
        host.asked[url.name] += 1
        if isinstance(answer := host[url.name], Exception):
            raise answer
        file.write(answer or await asyncio.Future())
        return False

    monkeypatch.setattr(links.Links, "_save", save)
    monkeypatch.setattr(links, "MAX_BACKOFF_SECONDS", 0)
    return host


async def retry(worker, **changes):
    record = worker.written("retries")[-1]
    history = History.read(record).model_copy(update=changes)
    await worker.finish(replace(record, headers=history.headers()))


@in_a_loop
async def test_the_worst_part_decides_and_a_broken_one_hides_nothing():
    async with running() as worker:
        calm, mixed, broken, empty = await worker.judge(
            post(b"|wordless", b"fine"),
            post(b"corrupt", b"fine", b"harm"),
            post(b"fine", b"corrupt"),
            post(),
        )
        assert decisions([calm, mixed, broken, empty]) == ["allow", "review", "error", "skip"]
        assert (of_parts(mixed), empty["parts"]) == (["error", "allow", "review"], [])
        assert (mixed["part"], mixed["sha256"]) == (2, sha256(b"harm").hexdigest())
        assert (mixed["error"], broken["error"]["code"]) == (None, "corrupt_image")
        letters = [History.read(letter).id for letter in worker.written("dead-letters")]
        assert sorted(letters) == [mixed["id"], broken["id"]]


@in_a_loop
async def test_each_part_is_cached_and_matched_by_itself():
    jobs = rise("memetag_batch_size_sum")
    async with running() as worker:
        await worker.judge(post(b"one", b"two"))
        await worker.decide(sha256=sha256(b"two").hexdigest(), decision="block")
        again, alone = await worker.judge(post(b"two", b"one", b"one"), b"one")
        assert (of_parts(again), again["cached"]) == (["block", "allow", "allow"], True)
        assert (again["reasons"], alone["decision"], jobs()) == (["bank_block"], "allow", 2)


@in_a_loop
async def test_a_caption_is_judged_alone_beside_pictures_and_across_them():
    jobs = rise("memetag_batch_size_sum")
    async with running() as worker:
        values = [
            json_post(caption="harm"),
            post(b"fine.", caption="harm"),
            post(b"fine.", b"halves", caption="it has two"),
            post(b"it has two", caption="halves"),
            post(b"halves", caption="It has two."),
            post(b"|wordless", caption="lunch"),
        ]
        verdicts = await worker.judge(*values)
        assert decisions(verdicts) == ["review"] * 4 + ["allow"] * 2
        quotes = [[(e["part"], e["text"]) for e in v["evidence"]] for v in verdicts[:4]]
        assert quotes == [[(None, "harm")]] * 2 + [[(None, "it has two halves")]] * 2
        assert of_parts(verdicts[2]) == ["allow", "allow"]
        done = jobs()
        assert all(verdict["cached"] for verdict in await worker.judge(*values))
        assert jobs() == done


@pytest.mark.parametrize("with_text", [True, False])
@pytest.mark.parametrize("decision", ["block", "allow"])
@in_a_loop
async def test_a_captions_verdict_sent_back_decides_on_that_post_alone(decision, with_text):
    values = [
        post(b"cat", caption="harm"),
        b"cat",
        post(b"cat", caption="hi"),
        post(caption="harm"),
    ]
    async with running(verdict_text=with_text) as worker:
        before = await worker.judge(*values)
        await worker.decide(**before[0] | {"decision": decision})
        assert decisions(await worker.judge(*values)) == [decision, "allow", "allow", "review"]
        assert worker.written("dead-letters") == []


@in_a_loop
async def test_one_part_sent_back_decides_on_that_part():
    async with running() as worker:
        (before,) = await worker.judge(post(b"harm", b"missed"))
        await worker.decide(**before["parts"][0] | {"decision": "allow"})
        await worker.decide(**before["parts"][1] | {"decision": "block"})
        (after,) = await worker.judge(post(b"harm", b"missed"))
        assert (of_parts(after), after["part"], after["evidence"]) == (["allow", "block"], 1, [])


@in_a_loop
async def test_a_caption_that_breaks_the_models_hides_no_harmful_picture():
    async with running() as worker:
        (verdict,) = await worker.judge(post(b"harm", caption="raise"))
        assert verdict["decision"] == "review"
        assert verdict["caption"]["error"]["code"] == "model_crash"


@in_a_loop
async def test_a_retry_downloads_only_what_is_missing(host):
    host |= {"a": b"fine", "b": DOWN, "c": GONE}
    async with running(url_hosts="cdn.invalid") as worker:
        await worker.finish(worker.record(post("a", "b", "c")))
        await retry(worker)
        assert worker.verdicts() == []
        host["b"] = b"harm"
        await retry(worker)
        (verdict,) = worker.verdicts()
        assert (of_parts(verdict), verdict["revises"]) == (["allow", "review", "error"], None)
        assert host.asked == {"a": 1, "b": 3, "c": 1}


@in_a_loop
async def test_a_retry_downloads_again_what_redis_has_lost(host):
    host |= {"a": b"fine", "b": DOWN}
    async with running(url_hosts="cdn.invalid") as worker:
        await worker.finish(worker.record(post("a", "b")))
        host["b"] = b"fine too"
        worker.redis.clear()
        await retry(worker)
        assert (of_parts(worker.verdicts()[0]), host.asked["a"]) == (["allow", "allow"], 2)


@in_a_loop
async def test_a_replay_downloads_only_what_failed(host):
    host |= {"a": b"fine", "b": GONE}
    async with running(url_hosts="cdn.invalid") as worker:
        await worker.judge(post("a", "b"))
        host["b"] = b"harm"
        (letter,) = worker.written("dead-letters")
        await worker.posts.outbox.retry(letter, History.start(History.read(letter).restore(letter)))
        await retry(worker)
        assert (decisions(worker.verdicts()), host.asked) == (["error", "review"], {"a": 1, "b": 2})


@pytest.mark.parametrize("harmful", [post("a", "b"), post(b"fine", "b", caption="harm")])
@in_a_loop
async def test_harm_does_not_wait_for_a_link_and_is_revised_when_it_comes(host, harmful):
    host |= {"a": b"harm", "b": DOWN}
    async with running(url_hosts="cdn.invalid") as worker:
        await worker.finish(worker.record(harmful))
        (early,) = worker.verdicts("flagged")
        assert (early["decision"], of_parts(early)[1]) == ("review", "error")
        await retry(worker)
        host["b"] = b"blocked"
        await worker.decide(sha256=sha256(b"blocked").hexdigest(), decision="block")
        await retry(worker)
        _, final = worker.verdicts("flagged")
        assert (final["decision"], final["revises"]) == ("block", early["verdict_id"])
        assert worker.written("dead-letters") == []


@in_a_loop
async def test_harm_that_arrives_on_a_retry_does_not_wait_for_the_last_link(host):
    host |= {"a": b"harm", "b": DOWN, "c": DOWN}
    async with running(url_hosts="cdn.invalid") as worker:
        await worker.decide(sha256=sha256(b"blocked").hexdigest(), decision="block")
        await worker.finish(worker.record(post("a", "b", "c")))
        host["b"] = b"blocked"
        await retry(worker)
        assert decisions(worker.verdicts()) == ["review", "block"]


@in_a_loop
async def test_a_link_that_never_comes_adds_a_dead_letter_and_no_second_verdict(host):
    host |= {"a": b"harm", "b": DOWN}
    async with running(url_hosts="cdn.invalid") as worker:
        await worker.finish(worker.record(post("a", "b")))
        await retry(worker, failing_since=1)
        assert decisions(worker.verdicts()) == ["review"]
        assert [History.read(r).code for r in worker.written("dead-letters")] == ["url_unavailable"]
        assert len(worker.written("retries")) == 1


@in_a_loop
async def test_a_drain_hands_on_a_post_with_the_links_that_it_has_judged(host):
    host |= {"a": b"fine", "b": None}
    async with running(url_hosts="cdn.invalid") as worker:
        await worker.deliver(worker.record(post("a", "b")))
        await until(lambda: worker.redis)
        worker.ledger.close()
        await worker.posts.drain()
        (handed_on,) = worker.written("retries")
        history = History.read(handed_on)
        assert (history.failures, worker.ledger.uncommitted) == (0, {POSTS: 1})
        assert {link.sha256 for link in history.links.values()} == {
            sha256(b"fine").hexdigest(),
            None,
        }


@in_a_loop
async def test_posts_with_more_links_than_memory_holds_are_judged_within_it(host, monkeypatch):
    held, most, examine = set(), [], parts.Parts._assess

    async def measured(self, content, *rest):
        held.add(content.key)
        most.append(len(held))
        try:
            return await examine(self, content, *rest)
        finally:
            held.remove(content.key)

    monkeypatch.setattr(parts.Parts, "_assess", measured)
    monkeypatch.setattr(parts, "_IMAGE_BYTES_IN_HAND", 3 * (size := MAX_IMAGE_BYTES // 1000))
    monkeypatch.setattr(parts, "_IMAGE_BYTES_FOR_EACH_THREAD", 0)
    names = [[f"{p}-{n}" for n in range(MAX_PARTS)] for p in range(3)]
    host |= {name: f"heavy 1 {name}|".encode().ljust(size) for some in names for name in some}
    async with running(url_hosts="cdn.invalid") as worker:
        verdicts = await worker.judge(*(post(*some) for some in names))
        assert [of_parts(verdict) for verdict in verdicts] == [["allow"] * MAX_PARTS] * 3
        assert max(most) <= 6  # three in the light lane, and three in the heavy one


@in_a_loop
async def test_a_post_of_heavy_parts_holds_up_no_ordinary_one(tmp_path):
    heavy = [f"heavy 1 await {tmp_path}/go {n}".encode() for n in range(MAX_PARTS)]
    async with running() as worker:
        await worker.deliver(*map(worker.record, [post(*heavy), post(*heavy[::-1]), b"ordinary"]))
        await until(worker.verdicts)
        assert [verdict["text"] for verdict in worker.verdicts()] == ["ordinary"]
        (tmp_path / "go").touch()
        await until(lambda: worker.ledger.uncommitted == {POSTS: 3})


@in_a_loop
async def test_a_path_that_takes_one_item_does_not_allow_the_rest():
    async with running(image_base64_path="images.0.image_base64") as worker:
        one, two = await worker.judge(post(b"fine"), post(b"fine", b"harm"))
        assert (one["decision"], one["unexamined"]) == ("allow", [])
        assert (two["decision"], two["unexamined"]) == ("review", ["parts"])
        await worker.decide(**two["parts"][0] | {"decision": "allow"})
        assert decisions(await worker.judge(post(b"fine", b"other"))) == ["review"]


@in_a_loop
async def test_blocking_a_post_for_its_unexamined_images_blocks_no_harmless_one():
    async with running(image_base64_path="images.0.image_base64") as worker:
        unseen, seen = await worker.judge(post(b"fine", b"harm"), post(b"harm", b"fine"))
        assert (unseen["part"], seen["part"]) == (None, 0)
        for verdict in (unseen, seen):
            await worker.decide(**verdict | {"decision": "block"})
        assert decisions(await worker.judge(b"fine", b"harm")) == ["allow", "block"]
        (refused,) = worker.written("dead-letters")
        assert History.read(refused).code == "invalid_feedback"


@in_a_loop
async def test_an_allow_sent_back_clears_only_the_part_that_decided():
    async with running() as worker:
        for expected in (["review", "review"], ["allow", "review"], ["allow", "allow"]):
            (verdict,) = await worker.judge(post(b"harm one", b"harm two"))
            assert of_parts(verdict) == expected
            await worker.decide(**verdict | {"decision": "allow"})


@in_a_loop
async def test_a_post_of_large_heavy_links_leaves_memory_for_others(host, monkeypatch, tmp_path):
    monkeypatch.setattr(parts, "MAX_IMAGE_BYTES", size := 1000)
    monkeypatch.setattr(parts, "_IMAGE_BYTES_IN_HAND", 2 * size)
    monkeypatch.setattr(parts, "_IMAGE_BYTES_FOR_EACH_THREAD", 0)
    names = list(map(str, range(MAX_PARTS)))
    host |= {name: f"heavy 1 await {tmp_path}/go {name}|".encode().ljust(size) for name in names}
    async with running(url_hosts="cdn.invalid") as worker:
        await worker.deliver(worker.record(post(*names)))
        await until(lambda: len(host.asked) == MAX_PARTS)
        async with asyncio.timeout(60):
            await worker.deliver(worker.record(b"ordinary"))
        await until(worker.verdicts)
        (tmp_path / "go").touch()
        await until(lambda: not worker.ledger.unfinished())
        assert [len(verdict["parts"]) for verdict in worker.verdicts()] == [1, MAX_PARTS]
