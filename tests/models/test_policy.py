import pytest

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
    ],
)
def test_a_slip_is_named(tmp_path, text, cause):
    with pytest.raises(SetupError, match=cause):
        policy(tmp_path, text)
