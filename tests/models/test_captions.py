import pytest

from memetag.models.captions import Caption


@pytest.mark.parametrize(
    ("typed", "shown", "spans"),
    [
        ("when you", "SEE\nTHE\n\nBILL.", ["when you SEE THE BILL"]),
        ("Look. I think...", "IT RAINS! AGAIN!", ["I think IT RAINS!"]),
        ("a penguin.", "WHO IS THERE?", ["WHO IS THERE? a penguin"]),
        ("one", "TWO", ["one TWO", "TWO one"]),
        ("Done.", "OVER!", []),
        ("\U0001f602", "WORDS", []),
        ("words", "", []),
    ],
)
def test_only_an_unfinished_sentence_spans(typed, shown, spans):
    assert [span.text for span in Caption(text=typed).spans("picture", shown)] == spans


def test_a_span_is_short_and_is_stored_under_its_picture():
    for span in Caption(text="word " * 4000).spans("picture", "WORD " * 4000):
        assert len(span.text) <= 401 and span.key.startswith("picture")
