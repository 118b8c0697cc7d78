import pytest

from memetag.models.bank_text import agreement

CAPTION = "THE NEIGHBOURS ARE GOOD PEOPLE\nWE CAN TRUST THEM NOW"


@pytest.mark.parametrize(
    "reading",
    [
        "The neighbours are good people. We can trust them now!",
        "THENEIGHBOURS ARE G00D PEOP1E\nWECANTRUST THÉM NOW",
        CAPTION.replace("NEIGHBOURS", "NEIGHBOUBS"),
        CAPTION.replace("NEIGHBOURS", "NEGHBOURS"),
        f"{CAPTION} 图",
        f"e n\n{CAPTION}",
        f"{CAPTION}\nmemes.example.com",
        f"{CAPTION} memes.example.com",
    ],
)
def test_noise_from_ocr_agrees(reading):
    assert agreement(CAPTION, reading) == agreement(reading, CAPTION) == "same"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("GOOD", "BAD"),
        ("GOOD", "FOOD"),
        ("GOOD", "NO GOOD"),
        ("ARE", "AREN'T"),
        ("CAN", "CAN'T"),
        ("TRUST", "DISTRUST"),
        ("NOW", "NOT"),
        ("WE", "HE"),
        ("NOW", "NOW\nNO"),
        ("NOW", "NOW\nJUST KIDDING"),
        ("NOW", "NOW 🔪"),
        ("\nWE CAN TRUST THEM NOW", ""),
    ],
)
@pytest.mark.parametrize("space", [" ", ""])
def test_a_short_change_of_meaning_never_agrees(before, after, space):
    first, second = (t.replace(" ", space) for t in (CAPTION, CAPTION.replace(before, after)))
    assert agreement(first, second) == agreement(second, first) == "unsure"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("we are hating them", "we are having them"),
        ("they are our friends", "they are our fiends"),
        ("WECANDOTHISTOGETHER", "WECANTDOTHISTOGETHER"),
        ("100% of them are welcome", "0% of them are welcome"),
        ("I hate trains", "I hate trans"),
        ("我们 欢迎 他们", "不 我们 欢迎 他们"),
        ("good.com", "evil.com"),
        (f"{CAPTION}\nmemes.example.com", f"{CAPTION}\njust kidding"),
        ("?!", "..."),
    ],
)
def test_other_captions_never_agree(first, second):
    assert "same" not in (agreement(first, second), agreement(second, first))


def test_a_watermark_that_is_misread_once_is_still_one():
    assert agreement(f"{CAPTION}\n@daily_memes", f"{CAPTION}\nOdaily mernes") == "same"


def test_a_shared_opening_is_not_enough_for_review():
    first, second = (f"one does not simply\n{end}" for end in ("walk into town", "fix the build"))
    assert agreement(first, second) == "different"
