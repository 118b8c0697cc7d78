"""Which posts are asked about, and what an answer can do to a verdict."""

import hashlib
import random

import pytest

from memetag.models.assessment import Assessment, Pdq
from memetag.models.bank.entry import Match
from memetag.models.errors import BadPost, SetupError
from memetag.models.judge import Judge
from memetag.models.opinion.doubts import FLAGGED_ALREADY, Band, Doubts
from memetag.models.opinion.opinions import Opinion, with_opinions
from memetag.models.opinion.prompt import MOST_WORDS, Answer
from memetag.models.policy import Policy
from memetag.models.post import Envelope
from memetag.models.settings import ModelSettings, PolicySettings

ORDINARY = [{"harmful": n / 250} for n in range(100)]  # the highest tenth is from 0.36
UNREAD = {"unexamined": ["unreadable_text"]}


@pytest.fixture
def judge_with(tmp_path):
    def judge(toml=None, ordinary=ORDINARY, with_text=True, **flags):
        if toml:
            (tmp_path / "policy.toml").write_text(toml)
        settings = PolicySettings(policy=toml and tmp_path / "policy.toml", **flags)
        policy = Policy.of(settings, {"harmful": 0.5}, second_opinion=True)
        return Judge(model="small", policy=policy, ordinary=ordinary, with_text=with_text)

    return judge


def meme(judge, score, match=None, name=None, **found):
    found = {"text": f"words {score}", "is_meme": True, "scores": {"harmful": score}} | found
    sha256 = hashlib.sha256(repr(name or found).encode()).hexdigest()
    return judge.part(sha256, None, Assessment(**found), match=match)


def wanted(*parts, caption=None, doubts=None):
    return [q.at for q in (doubts or Doubts(0.1)).questions(parts, caption) if q.wanted]


def verdict(piece, chance):
    answer = Answer(reason="Because.", category="hate" if chance > 0.5 else "none", chance=chance)
    opinion = Opinion(status="answered", model="large", answer=answer)
    return piece.judge.combine(Envelope(id="1"), *with_opinions([piece], None, {0: opinion}))


@pytest.mark.parametrize("ordinary", [[], [0.001] * 100, [0.49] * 100])
def test_the_band_holds_its_share_of_any_traffic_whatever_the_bundle_expected(ordinary):
    band, draw = Band(0.1, ordinary), random.Random(0)
    for scale in (0.4, 0.01):  # the traffic changes
        risks = [scale * draw.random() if n % 20 else FLAGGED_ALREADY for n in range(3000)]
        inside = [band.holds(str(draw.random()), risk) for risk in risks]
        sent = [risk for risk, held in zip(risks[1000:], inside[1000:], strict=True) if held]
        assert len(sent) / 2000 == pytest.approx(0.1, abs=0.015)
        assert min(sent) > 0.85 * scale


def test_equal_risks_and_a_viral_meme_do_not_move_the_share():
    band, inside = Band(0.1, []), []
    for n in range(900):
        inside.append(band.holds(hashlib.sha256(bytes(n)).hexdigest(), 0.2))
        assert band.holds("viral", 0.4)
    assert sum(inside) == pytest.approx(90, abs=20)


def test_one_meme_by_itself_is_ranked_among_the_bundles_ordinary_ones(judge_with):
    assert wanted(meme(judge_with(), 0.38)) == [0]
    assert wanted(meme(judge_with(), 0.3)) == []
    assert wanted(meme(judge_with(review_threshold=0.95), 0.38)) == [0]
    assert wanted(meme(judge_with(ordinary=[]), 0.01)) == [0]


def test_nothing_is_asked_where_no_answer_would_matter(judge_with):
    judge = judge_with()
    doubtful = meme(judge, 0.45)
    allowed = Match.model_construct(decision="allow")
    assert wanted(meme(judge, 0.1), doubtful) == [1]
    assert wanted(meme(judge, 0.9)) == wanted(meme(judge, 0.9), doubtful) == []
    assert wanted(doubtful, caption=meme(judge, 0.9)) == []
    assert wanted(doubtful, judge.part(None, None, BadPost("corrupt_image", ""))) == []
    assert wanted(meme(judge, 0.45, allowed)) == wanted(meme(judge, 0.45, is_meme=False)) == []
    assert wanted(meme(judge, 0.45, unexamined=["frames"])) == []


def test_a_doubtful_caption_sends_its_meme_and_unjudged_words_are_always_sent(judge_with):
    judge = judge_with()
    (question,) = Doubts(0.1).questions([meme(judge, 0.01)], meme(judge, 0.45, text="typed"))
    assert (question.wanted, question.words, question.caption) == (True, "words 0.01", "typed")
    assert wanted(meme(judge, 0.01, is_meme=False, **UNREAD), doubts=Doubts(0)) == [0]
    assert wanted(caption=meme(judge, 0.01, unexamined=["unsupported_language"])) == [0]
    assert wanted(meme(judge, 0.01, **UNREAD), meme(judge, 0.9)) == []


def test_recompressed_copies_are_one_meme_and_other_words_or_pictures_are_not(judge_with):
    doubts = Doubts(1)

    def name(bits, text):
        part = meme(judge_with(), 0.2, text=text, pdq=Pdq(hash=f"{bits:064x}", quality=90))
        return doubts.questions([part], None)[0].meme

    first = name(0, "Some words")
    assert name(0b111, "SOME  WORDS") == first
    assert first not in (name(2**60 - 1, "Some words"), name(0, "Other words"))


def test_by_default_an_opinion_can_only_send_to_review(judge_with):
    judge = judge_with(block_threshold=0.95)
    flagged = verdict(meme(judge, 0.4), 0.99)
    assert (flagged.decision, flagged.reasons) == ("review", ["second_opinion"])
    assert (flagged.risk, flagged.scores["second_opinion"]) == (0.99, 0.99)
    assert (flagged.explanation, flagged.second_opinion.category) == ("Because.", "hate")
    assert [each.score for each in flagged.evidence] == ["second_opinion"]
    for piece in (meme(judge, 0.6), meme(judge, 0.4), meme(judge, 0.1, **UNREAD)):
        after = verdict(piece, 0.01)
        assert (after.decision, after.risk) == (piece.part.decision, piece.part.risk)


def test_a_policy_can_let_it_block_and_clear(judge_with):
    judge = judge_with("[harmful]\nblock = 0.95\n[second_opinion]\nblock = 0.9\nclear = 0.05")
    assert wanted(meme(judge, 0.6), meme(judge, 0.45)) == [0]
    assert wanted(meme(judge, 0.99)) == []
    assert verdict(meme(judge, 0.6), 0.95).decision == "block"
    cleared = verdict(meme(judge, 0.6, **UNREAD), 0.05)
    assert (cleared.decision, cleared.reasons) == ("allow", ["second_opinion_cleared"])
    assert (cleared.risk, cleared.scores.harmful, cleared.evidence) == (0.05, 0.6, [])
    assert verdict(meme(judge, 0.6), 0.1).decision == "review"
    for unseen in ({"unexamined": ["frames"]}, {"text": "a" * (MOST_WORDS + 1)}):
        assert verdict(meme(judge, 0.6, **unseen), 0.01).decision == "review"


def test_without_verdict_text_there_is_no_explanation(judge_with):
    assert "Because" not in verdict(meme(judge_with(with_text=False), 0.4), 0.9).model_dump_json()


def test_a_verdict_says_if_any_part_went_without_its_opinion(judge_with):
    judge = judge_with()
    late = {1: Opinion(status="timeout", model="large")}
    parts = with_opinions([meme(judge, 0.45), meme(judge, 0.4)], None, late)
    assert judge.combine(Envelope(id="1"), *parts).second_opinion.status == "timeout"


@pytest.mark.parametrize("toml", ["[harmful]\nclear = 0.1", "[second_opinion]\nclear = 0.5"])
def test_a_wrong_clear_is_refused(judge_with, toml):
    with pytest.raises(SetupError, match="clear"):
        judge_with(toml)


def test_the_table_does_nothing_without_an_endpoint(tmp_path):
    (tmp_path / "policy.toml").write_text("[second_opinion]\nblock = 0.9\nclear = 0.1")
    policy = Policy.of(PolicySettings(policy=tmp_path / "policy.toml"), {"harmful": 0.5})
    assert policy == Policy(review={"harmful": 0.5}, block={})


@pytest.mark.parametrize("url", ["localhost:8000", "http://me:secret@host/v1", "http://host?key=1"])
def test_a_url_holds_no_secret_and_needs_a_model(url):
    with pytest.raises(ValueError, match="no password and no query"):
        ModelSettings(second_opinion_url=url, second_opinion_model="large")
    with pytest.raises(ValueError, match="needs --second-opinion-model"):
        ModelSettings(second_opinion_url="http://host/v1")
