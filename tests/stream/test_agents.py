"""The path of a post, in this process and with no server."""

import asyncio
import functools
import json
from dataclasses import replace
from hashlib import sha256
from weakref import WeakSet

import pytest
from kafka_rig import json_post

from memetag.models.errors import SetupError
from memetag.stream.wire import links
from memetag.stream.wire.records import History

from .in_process import rise, running, until
from .stand_in.pipeline import Pipeline, bundle

POSTS = ("memetag.posts", 0)
WORDS = "they ruin our town"
LINK = json_post(image_url="http://cdn.invalid/a")


def in_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def decisions(verdicts):
    return [verdict["decision"] for verdict in verdicts]


@pytest.fixture
def answers(monkeypatch):
    """What the host gives for each download in turn: bytes, an error, or None for silence."""
    answers = []

    async def save(self, url, file, first_try):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        file.write(answer or await asyncio.Future())
        return False

    monkeypatch.setattr(links.Links, "_save", save)
    monkeypatch.setattr(links, "MAX_BACKOFF_SECONDS", 0)
    return answers


@in_a_loop
async def test_each_record_gets_a_verdict_and_those_that_need_someone_are_flagged():
    async with running() as worker:
        verdicts = await worker.judge(b"fine", json_post(b"harm"), b"|wordless", b"corrupt", b"{")
        assert decisions(verdicts) == ["allow", "review", "skip", "error", "error"]
        assert sorted(v["id"] for v in worker.verdicts("flagged")) == ["1", "3", "4"]
        letters = {History.read(r).code: r.value for r in worker.written("dead-letters")}
        assert letters == {"corrupt_image": b"corrupt", "invalid_json": b"{"}
        assert worker.ledger.uncommitted == {POSTS: 5}


@in_a_loop
async def test_an_offset_waits_until_the_broker_has_the_verdict():
    async with running() as worker:
        held = worker.producer.held = []
        await worker.deliver(worker.record(b"fine"))
        await until(lambda: len(held) == 2)  # and what the window keeps of the post
        for acknowledgement in held:
            await asyncio.sleep(0.01)
            assert worker.ledger.uncommitted == {}
            acknowledgement.set_result(None)
        await until(lambda: worker.ledger.uncommitted == {POSTS: 1})


@pytest.mark.parametrize(("image", "tries"), [(b"harm", 1), (b"heavy 1 harm", 2)])
@in_a_loop
async def test_copies_and_reposts_cost_the_models_nothing(image, tries):
    jobs = rise("memetag_batch_size_sum")
    reposts = rise("memetag_cache_lookups_total", result="scores")
    async with running() as worker:
        copies = await worker.judge(*[image] * 10)
        assert [verdict["cached"] for verdict in copies].count(False) == 1
        again = await worker.judge(image, image)
        assert set(decisions(copies + again)) == {"review"}
        assert (jobs(), reposts()) == (tries, 2)
        assert len({verdict["verdict_id"] for verdict in copies + again}) == 12
        for ruling, decision in [("block", "block"), ("allow", "allow"), ("withdraw", "review")]:
            await worker.decide(sha256=again[0]["sha256"], decision=ruling)
            assert decisions(await worker.judge(image, image)) == [decision] * 2


@in_a_loop
async def test_links_that_are_reposts_get_the_first_verdict_and_meet_the_bank(answers):
    answers += [b"harm"] * 13
    overlaid = json_post(image_url="http://cdn.invalid/a", overlay_text="fine")
    own = dict.fromkeys(["id", "source", "verdict_id", "judged_at", "posted_at", "cached"])
    reposts = rise("memetag_cache_lookups_total", result="scores")
    async with running(url_hosts="cdn.invalid") as worker:
        first = [*await worker.judge(LINK), *await worker.judge(overlaid)]
        again = await worker.judge(LINK, overlaid)
        assert [verdict | own for verdict in again] == [verdict | own for verdict in first]
        assert [verdict["cached"] for verdict in first + again] == [False, False, True, True]
        assert (reposts(), worker.ledger.uncommitted) == (2, {POSTS: 4})
        for ruling, decision in [("block", "block"), ("allow", "allow"), ("withdraw", "review")]:
            await worker.decide(sha256=first[0]["sha256"], decision=ruling)
            assert decisions(await worker.judge(LINK, LINK, LINK)) == [decision] * 3


@in_a_loop
async def test_heavy_posts_and_their_copies_give_up_their_slots(tmp_path):
    jobs = rise("memetag_batch_size_sum")
    async with running() as worker:
        heavy = [worker.record(f"heavy 1 await {tmp_path}/go".encode()) for _ in range(50)]
        await worker.deliver(*heavy, worker.record(b"ordinary"))
        await until(worker.verdicts)
        assert [verdict["text"] for verdict in worker.verdicts()] == ["ordinary"]
        assert worker.ledger.uncommitted == {}
        (tmp_path / "go").touch()
        await until(lambda: worker.ledger.uncommitted == {POSTS: 51})
        assert jobs() == 3  # no late copy tried the light lane again


@in_a_loop
async def test_a_post_that_breaks_the_models_is_blamed_until_it_is_replayed():
    restarts = rise("memetag_model_restarts_total")
    async with running() as worker:
        blamed, other = await worker.judge(b"raise", b"fine")
        assert (blamed["error"]["code"], other["decision"]) == ("model_crash", "allow")
        assert (decisions(await worker.judge(b"raise")), restarts()) == (["error"], 2)
        replayed = History.start(worker.record(b"raise")).headers()
        await worker.finish(worker.record(b"raise", "memetag.retries", replayed))
        assert restarts() == 4


@in_a_loop
async def test_a_dead_letter_that_is_too_large_points_at_its_record():
    async with running() as worker:
        worker.producer.limits["memetag.dead-letters"] = 100
        (verdict,) = await worker.judge(b"corrupt".ljust(101))
        (letter,) = worker.written("dead-letters")
        history = History.read(letter)
        assert (letter.value, history.pointer) == (b"", True)
        assert dict(history.source) == verdict["source"]


@in_a_loop
async def test_a_failed_download_is_retried_under_its_first_source(answers):
    answers += [links.Unavailable("busy"), links.Unavailable("busy"), b"harm"]
    async with running(url_hosts="cdn.invalid") as worker:
        await worker.finish(first := worker.record(LINK))
        assert (worker.verdicts(), worker.ledger.uncommitted) == ([], {POSTS: 1})
        for failures in (1, 2):
            retry = worker.written("retries")[-1]
            assert History.read(retry).failures == failures
            await worker.finish(retry)
        (verdict,) = worker.verdicts()
        assert (verdict["decision"], verdict["source"]) == ("review", dict(first.source))


@pytest.mark.parametrize("cause", ["overdue", "too large to retry"])
@in_a_loop
async def test_a_download_that_cannot_be_retried_is_dead_lettered(answers, cause):
    answers.append(links.Unavailable("busy"))
    async with running(url_hosts="cdn.invalid") as worker:
        record = worker.record(LINK, "memetag.retries")
        if cause == "overdue":
            history = History.start(record).model_copy(update={"failures": 9, "failing_since": 1})
            record = replace(record, headers=history.headers())
        else:
            worker.producer.limits["memetag.retries"] = 1
        await worker.finish(record)
        assert [v["error"]["code"] for v in worker.verdicts()] == ["url_unavailable"]
        assert [letter.value for letter in worker.written("dead-letters")] == [LINK]
        assert worker.written("retries") == []


@in_a_loop
async def test_a_drain_hands_a_download_on_and_starts_no_further_post(answers):
    answers.append(None)
    async with running(url_hosts="cdn.invalid") as worker:
        await worker.deliver(worker.record(LINK))
        await until(lambda: not answers)
        worker.ledger.close()
        await worker.deliver(worker.record(b"late"))
        await worker.posts.drain()
        assert [retry.value for retry in worker.written("retries")] == [LINK]
        assert (worker.verdicts(), worker.ledger.uncommitted) == ([], {POSTS: 1})


@in_a_loop
async def test_a_block_of_bytes_covers_copies_once_they_are_posted():
    image = f"{WORDS}|town".encode()
    async with running() as worker:
        await worker.decide(sha256=sha256(image).hexdigest(), decision="block")
        assert decisions(await worker.judge(image + b"|smaller")) == ["allow"]
        (exact,) = await worker.judge(json_post(image, overlay_text="other words"))
        copy, recaptioned = await worker.judge(image + b"|smaller", b"lunch is at noon|town")
        assert [v["match"]["kind"] for v in (exact, copy)] == ["exact", "copy"]
        assert decisions([exact, copy, recaptioned]) == ["block", "block", "allow"]
        assert json.loads(worker.written("bank")[-1].value)["text"] == WORDS


@pytest.mark.parametrize(("words", "decision"), [(WORDS, "block"), ("harm, some say", "allow")])
@in_a_loop
async def test_a_verdict_sent_back_decides_on_the_picture_with_its_overlay_text(words, decision):
    posts = [json_post(b"template", overlay_text=x) for x in (words, "harm", "lunch at noon", None)]
    async with running() as worker:
        before = await worker.judge(*posts)
        assert before[0]["overlay_text"] == words and before[0]["decision"] != decision
        await worker.decide(**before[0] | {"decision": decision})
        after = await worker.judge(*posts)
        assert decisions(after) == [decision, *decisions(before[1:])]
        assert [bool(verdict["match"]) for verdict in after] == [True, False, False, False]


@pytest.mark.parametrize("decision", ["block", "allow"])
@pytest.mark.parametrize("words", ["harm in our town", "harm in\nour town"])
@in_a_loop
async def test_a_verdict_without_its_words_decides_on_its_caption_alone(words, decision):
    posts = [json_post(b"|town", overlay_text=x) for x in (words, "harm", "lunch at noon", None)]
    async with running(verdict_text=False, block_near_matches=True) as worker:
        before = await worker.judge(*posts)
        await worker.decide(**before[0] | {"decision": decision})
        after = await worker.judge(*posts)
        assert decisions(after) == [decision, *decisions(before[1:])]
        assert [bool(verdict["match"]) for verdict in after] == [True, False, False, False]
        assert "our town" not in json.dumps(before + after)
        # Redis gives the bank the words at once. With other spacing, the next post does.
        entries = [r.value for r in worker.written("bank") if not r.key.startswith(b"history:")]
        stored = [json.loads(entry).get("overlay_text") for entry in entries]
        assert stored == ([None, words] if "\n" in words else [words])


@in_a_loop
async def test_bad_feedback_is_dead_lettered():
    async with running() as worker:
        await worker.decide(sha256="0" * 64, decision="review")
        assert [History.read(r).code for r in worker.written("dead-letters")] == [
            "invalid_feedback"
        ]
        assert worker.written("bank") == []


@in_a_loop
async def test_past_the_rate_the_models_blocks_are_reviews_and_the_banks_stand():
    held = rise("memetag_blocks_held_total")
    async with running(block_threshold=0.8, max_block_rate=0.003) as worker:
        active = rise("memetag_block_guard_active")
        verdicts = [(await worker.judge(f"harm {n}".encode()))[0] for n in range(5)]
        assert decisions(verdicts) == ["block"] * 3 + ["review"] * 2
        assert (verdicts[-1]["reasons"], held(), active()) == (["harmful", "block_rate"], 2, 1)
        await worker.decide(sha256=verdicts[-1]["sha256"], decision="block")
        assert decisions(await worker.judge(b"harm 4")) == ["block"]


@in_a_loop
async def test_a_score_that_only_the_manifest_names_decides_and_is_measured(tmp_path):
    own = bundle(score="spam")
    own.save(tmp_path / "own")
    total = rise("memetag_score_sum", score="spam", model=own.name)
    samples = [rise("memetag_gate_samples_total", result=r) for r in ("miss", "harmless")]
    async with running(model=tmp_path / "own") as worker:
        flagged, *gated = await worker.judge(b"harm", b"gated", b"gated harm", b"gated harm")
        assert (flagged["reasons"], flagged["scores"]["spam"], total()) == (["spam"], 0.9, 0.9)
        assert (set(decisions(gated)), [sampled() for sampled in samples]) == ({"allow"}, [1, 1])


@pytest.mark.parametrize(
    ("current", "shadow", "expected"),
    [("words", "picture", "stricter"), ("picture", "words", "laxer"), ("words", "words", None)],
)
@in_a_loop
async def test_the_shadow_sees_a_wordless_picture_if_either_bundle_scores_it(
    current, shadow, expected, tmp_path
):
    for name, needs in (("current", current), ("shadow", shadow)):
        bundle("0.8", needs=needs).save(tmp_path / name)
    results = ("agree", "stricter", "laxer", "skipped")
    counts = {result: rise("memetag_shadow_posts_total", result=result) for result in results}
    async with running(model=tmp_path / "current") as worker:
        await worker.shadow(tmp_path / "shadow")
        await worker.judge(b"|wordless")
    assert [result for result in results if counts[result]()] == ([expected] if expected else [])


@in_a_loop
async def test_a_swap_just_as_a_post_goes_to_the_models_restarts_nothing(tmp_path):
    bundle("0.8").save(tmp_path / "next")
    batches, restarts = rise("memetag_batch_size_count"), rise("memetag_model_restarts_total")
    async with running() as worker:
        settings = worker.settings.model_copy(update={"model": tmp_path / "next"})
        loaded = await worker.inference.load(settings)
        await worker.deliver(worker.record(b"fine"))
        while not batches():  # noqa: ASYNC110 (to come in the loop's very next turn)
            await asyncio.sleep(0)
        worker.inference.use(loaded, None)
        await until(worker.verdicts)
    assert (decisions(worker.verdicts()), restarts()) == (["allow"], 0)


@in_a_loop
async def test_a_bundle_that_one_process_cannot_load_stays_in_no_other(tmp_path, monkeypatch):
    bundle().save(tmp_path / "next")
    loaded, load = WeakSet(), Pipeline.load

    def only_the_first_has_memory(settings, shared):
        if loaded:
            raise SetupError("The card is out of memory.")
        loaded.add(pipeline := load(settings, shared))
        return pipeline

    async with running(processes=2) as worker:
        monkeypatch.setattr(Pipeline, "load", only_the_first_has_memory)
        with pytest.raises(SetupError, match="out of memory"):
            await worker.shadow(tmp_path / "next")
        await until(lambda: not loaded)
        assert decisions(await worker.judge(b"fine")) == ["allow"]


@in_a_loop
async def test_an_edit_is_known_by_posted_at_though_the_first_post_is_judged_last(answers):
    answers += [links.Unavailable("busy"), b"fine"]
    async with running(url_hosts="cdn.invalid") as worker:
        await worker.finish(first := worker.record(LINK))
        await asyncio.sleep(0.002)
        await worker.finish(replace(worker.record(b"harm"), key=first.key))
        await asyncio.sleep(0.002)
        await worker.finish(*worker.written("retries"))
    edit, late = worker.verdicts()
    assert (late["id"], decisions([edit, late])) == (edit["id"], ["review", "allow"])
    assert late["judged_at"] > edit["judged_at"] and late["posted_at"] < edit["posted_at"]
    assert late["source"]["offset"] < edit["source"]["offset"]
