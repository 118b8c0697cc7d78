import json
from datetime import UTC, datetime

import pytest

from memetag.models.assessment import Assessment
from memetag.models.bank.entry import Match, caption_hash
from memetag.models.captions import Caption
from memetag.models.errors import BadPost
from memetag.models.judge import Judge
from memetag.models.policy import Policy
from memetag.models.post import MAX_PARTS, MAX_TEXT_CHARS, Content, Envelope, Source
from memetag.models.settings import PolicySettings
from memetag.models.verdict import Verdict

POLICY = Policy(review={"harmful": 0.5, "hate_speech": 0.5}, block={"hate_speech": 0.9})
JUDGE = Judge(model="test", policy=POLICY)
CONTENT = Content(image=b"image", overlay_text="secret caption")


def meme(**scores):
    return Assessment(text="words", is_meme=True, scores=scores)


@pytest.mark.parametrize(
    ("assessment", "expected"),
    [
        (Assessment(), ("skip", ["no_text"])),
        (Assessment(unexamined=("frames",)), ("review", ["unexamined"])),
        (Assessment(text="words", is_meme=False), ("allow", ["not_meme"])),
        (meme(harmful=0.49), ("allow", [])),
        (meme(harmful=0.1, unknown=0.99), ("review", ["unknown"])),
        (meme(harmful=0.1, unknown=0.01), ("allow", [])),
        (meme(harmful=0.5), ("review", ["harmful"])),
        (meme(harmful=1.0, hate_speech=0.6), ("review", ["harmful", "hate_speech"])),
        (meme(harmful=0.6, hate_speech=0.9), ("block", ["hate_speech"])),
    ],
)
def test_decisions(assessment, expected):
    assert POLICY.decide(assessment) == expected


def test_a_score_that_only_the_bundle_knows_is_judged_like_any_other():
    policy = Policy.of(PolicySettings(), {"harmful": 0.5, "spam": 0.8})
    judge = Judge(model="test", policy=policy)
    verdict = judge.verdict(Envelope(id="a"), CONTENT, meme(harmful=0.1, spam=0.99))
    assert (verdict.decision, verdict.reasons) == ("review", ["spam"])
    assert json.loads(verdict.model_dump_json())["scores"]["spam"] == 0.99
    assert verdict.risk > policy.risk(meme(harmful=0.1))


def match(decision):
    at = datetime(2027, 1, 2, tzinfo=UTC)
    fields = {"distance": None, "moderator": None, "decided_at": at, "labels": {}}
    return Match(entry="sha", kind="exact", decision=decision, **fields)


@pytest.mark.parametrize(
    ("result", "ruling", "held", "expected"),
    [
        (meme(harmful=0.1), "block", True, ("block", ["bank_block"])),
        (BadPost("x", "Why."), "block", False, ("block", ["bank_block"])),
        (meme(hate_speech=1), "allow", False, ("allow", ["bank_allow"])),
        (Assessment(unexamined=("lines",)), "allow", False, ("allow", ["bank_allow"])),
        (Assessment(), "review", False, ("review", ["bank_near_match"])),
        (meme(hate_speech=1), "review", False, ("block", ["hate_speech", "bank_near_match"])),
        (meme(hate_speech=1), None, True, ("review", ["hate_speech", "block_rate"])),
        (meme(harmful=0.1), None, True, ("allow", [])),
    ],
)
def test_the_bank_and_the_hold_on_blocks(result, ruling, held, expected):
    found, holds = ruling and match(ruling), lambda model_blocks: model_blocks and held
    verdict = JUDGE.verdict(Envelope(id="a"), CONTENT, result, match=found, holds=holds)
    assert (verdict.decision, verdict.reasons) == expected
    assert (verdict.match, verdict.error, verdict.unexamined) == (found, None, [])
    assert verdict.risk == (1 if ruling == "block" else POLICY.risk(result))


def test_with_text_off_no_field_has_the_words():
    found = Assessment(
        text="secret words", tags=("secret",), scores={"harmful": 1}, evidence={"harmful": "secret"}
    )
    for with_text in (True, False):
        judge = Judge(model="test", policy=POLICY, with_text=with_text)
        verdict = judge.verdict(Envelope(id="a"), CONTENT, found)
        assert ("secret" in verdict.model_dump_json(), verdict.decision) == (with_text, "review")
        assert [each.score for each in verdict.evidence] == ["harmful"]


def test_a_verdict_from_before_evidence_and_language_parses():
    old = JUDGE.verdict(Envelope(id="a"), CONTENT, meme(harmful=0.9))
    parsed = Verdict.model_validate_json(old.model_dump_json(exclude={"evidence", "language"}))
    assert (parsed.decision, parsed.evidence, parsed.language) == ("review", [], None)


def test_verdicts_that_0_2_0_wrote_still_parse(stored):
    old = (stored.parent / "stream" / "tools" / "verdict-0.2.0.json").read_bytes()
    verdict = Verdict.model_validate_json(old)
    assert verdict.model_dump(mode="json").items() >= json.loads(old).items()


def test_what_was_not_computed_is_null():
    envelope = Envelope(id="a", posted_at=datetime(2027, 1, 2, 8, 0, 0, 120500, UTC))
    verdict = json.loads(JUDGE.verdict(envelope, None, BadPost("x", "Why.")).model_dump_json())
    assert verdict["error"] == {"code": "x", "message": "Why."}
    assert verdict["scores"] == {"harmful": None, "hate_speech": None}
    assert [verdict[name] for name in ("risk", "is_meme", "gate", "text", "match")] == [None] * 5
    assert verdict["posted_at"] == "2027-01-02T08:00:00.120Z"


def test_verdict_id_repeats_only_for_the_same_record_and_decision():
    def verdict_id(offset, score):
        envelope = Envelope(id="a", source=Source(topic="t", partition=0, offset=offset))
        return JUDGE.verdict(envelope, CONTENT, meme(harmful=score)).verdict_id

    assert verdict_id(1, 0.1) == verdict_id(1, 0.2)
    assert len({verdict_id(1, 0.1), verdict_id(2, 0.1), verdict_id(1, 0.7)}) == 3


def test_a_score_that_is_not_finite_cannot_be_held():
    with pytest.raises(ValueError):
        meme(harmful=float("nan"))


def test_overlay_text_is_part_of_the_key_unless_blank():
    keys = [
        Content(image=b"x", overlay_text=text).key for text in (None, " \n\u200b", "a", "\ud800")
    ]
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3


def test_a_post_of_twenty_parts_fits_a_record_whatever_it_holds():
    words = "\x01" * MAX_TEXT_CHARS  # each takes six bytes in JSON
    labels = {f"{n:\x01<256}": "\x01" * 256 for n in range(32)}
    scores = dict.fromkeys(["harmful", "hate_speech", "violence", "harassment"], 0.6)
    found = Assessment(text=words, scores=scores, evidence=dict.fromkeys(scores, words[:401]))
    near = match("review").model_copy(update={"labels": labels})
    envelope = Envelope(id=words[:4096], post_id=words[:4096], metadata={"a": "a" * 2**18})
    for count in (1, MAX_PARTS):
        parts = [JUDGE.part("0" * 64, words, found, match=near)] * count
        verdict = JUDGE.combine(envelope, parts, JUDGE.caption(Caption(text=words), [found], parts))
        assert len(verdict.model_dump_json().encode()) < 950_000
        assert verdict.text == verdict.overlay_text == words
        assert verdict.parts[-1].overlay_sha256 == caption_hash(words)


def test_with_text_off_no_part_caption_or_span_has_the_words():
    calm = Assessment(text="secret", tags=("secret",), scores={"hate_speech": 0.1})
    span = Assessment(
        text="secret", scores={"hate_speech": 0.6}, evidence={"hate_speech": "secret"}
    )
    for with_text in (True, False):
        judge = Judge(model="test", policy=POLICY, with_text=with_text)
        parts = [judge.part("0" * 64, "secret", calm)] * 2
        caption = judge.caption(Caption(text="secret"), [calm, span], parts)
        verdict = judge.combine(Envelope(id="a"), parts, caption)
        assert ("secret" in verdict.model_dump_json(), verdict.decision) == (with_text, "review")


def test_a_post_counts_once_towards_the_hold_and_none_of_its_parts_blocks_past_it():
    asked, parts = [], [JUDGE.part(digit * 64, None, meme(hate_speech=1)) for digit in "01"]
    verdict = JUDGE.combine(Envelope(id="a"), parts, holds=lambda b: asked.append(b) or True)
    assert asked == [True]
    assert [each.decision for each in (verdict, *verdict.parts)] == ["review"] * 3
