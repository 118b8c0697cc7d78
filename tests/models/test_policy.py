import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memetag.models.assessment import Assessment
from memetag.models.errors import SetupError
from memetag.models.policy import Policy
from memetag.models.settings import PolicySettings

THRESHOLDS = {"harmful": 0.4, "hate_speech": 0.3}


def policy(tmp_path, text, **flags):
    (tmp_path / "policy.toml").write_text(text, encoding="utf-8")
    return Policy.of(PolicySettings(policy=tmp_path / "policy.toml", **flags), THRESHOLDS)


def test_the_file_comes_before_the_flags_and_they_before_the_bundle(tmp_path):
    text = "\ufeff[Hate-Speech]\r\nReview = 0.7\r\nblock = 1\r\n"
    assert policy(tmp_path, text) == Policy(
        review={"harmful": 0.4, "hate_speech": 0.7}, block={"hate_speech": 1}
    )
    assert policy(tmp_path, text, review_threshold=0, block_threshold=0.9) == Policy(
        review={"harmful": 0, "hate_speech": 0.7}, block={"harmful": 0.9, "hate_speech": 1}
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[harmfull]\nreview = 0.5", r"'harmfull'.*\[harmful\], \[hate_speech\]"),
        ("review = 0.5", "'review' is not a score"),
        ("[harmful]\nblok = 0.5", r"harmful\.blok: Extra"),
        ("[harmful]\nblock = 90", r"harmful\.block: .* less than or equal to 1"),
        ("[harmful]\nblock = false", r"harmful\.block: .* valid number"),
        ("[harmful]\nblock = nan", r"harmful\.block"),
        ("[harmful]\nblock = 0,9", "not TOML.*line 2"),
        ("[harmful]\nreview = 0.9\nblock = 0.5", "blocks below its review"),
        ("[harmful]\nblock = 0.9\nBlock = 0.5", "set twice"),
        ("", "sets no threshold"),
        ("[unexamined]", "sets no threshold"),
        ('unexamined = "allow"', r"write \[unexamined\] on one line"),
        ('[[unexamined]]\ntext = "allow"', r"write \[unexamined\] on one line"),
        ('[unexamined]\nlanguage = "allow"', "'language' is not a cause.*unsupported_language"),
        ('[unexamined]\ntext = "skip"', 'text must be "allow", "review" or "block"'),
        ("[unexamined]\ntext = false", "text must be"),
        ('[unexamined]\ntext = ["allow"]', "text must be"),
        ("[unexamined]\ntext = allow", "not TOML.*line 2"),
        ('[unexamined]\ncut_short = "allow"\ncut-short = "block"', "cut_short is set twice"),
    ],
)
def test_a_slip_is_named(tmp_path, text, cause):
    with pytest.raises(SetupError, match=cause):
        policy(tmp_path, text)


@pytest.mark.parametrize(
    ("causes", "harmful", "expected"),
    [
        (["unsupported_language"], 0.1, ("allow", [])),
        (["unsupported_language"], 0.9, ("review", ["harmful"])),
        (["unsupported_language", "lines"], 0.1, ("review", ["unexamined"])),
        (["lines"], 0.9, ("review", ["harmful", "unexamined"])),
        (["lines", "cut_short"], 0.1, ("block", ["unexamined"])),
    ],
)
def test_the_strictest_cause_of_unexamined_decides(tmp_path, causes, harmful, expected):
    text = "\ufeff[Unexamined]\r\nUnsupported-Language = 'Allow'\r\ncut_short = 'BLOCK'\r\n"
    found = Assessment(text="words", unexamined=causes, scores={"harmful": harmful})
    assert policy(tmp_path, text).decide(found) == expected


SHARES = st.floats(0, 1) | st.sampled_from([0, 0.3, 0.299999, 0.3 - 1e-12, 1])
BY_SCORE = st.dictionaries(st.sampled_from("abc"), SHARES)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(review=BY_SCORE, block=BY_SCORE, scores=BY_SCORE.filter(bool))
def test_risk_is_from_a_half_up_exactly_when_a_score_flags(review, block, scores):
    rules, found = Policy(review=review, block=block), Assessment(scores=scores)
    flagged = rules.decide(found)[0] != "allow"
    assert (rules.risk(found) >= 0.5, bool(rules.flags(found))) == (flagged, flagged)
    assert 0 <= rules.risk(found) <= 1


def test_the_score_that_is_furthest_past_its_own_threshold_is_the_worst():
    rules = Policy(review={"common": 0.8, "rare": 0.2}, block={})
    found = Assessment(scores={"common": 0.9, "rare": 0.5})
    assert (rules.flags(found), rules.risk(found)) == (["rare", "common"], 0.8)
