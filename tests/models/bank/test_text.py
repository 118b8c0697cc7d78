import pytest

from memetag.models.bank.text import agreement

CAPTION = "THE NEIGHBOURS ARE GOOD PEOPLE\nWE CAN TRUST THEM NOW"
WALL = """Minutes of the garden club, held on a wet Tuesday in the village hall.
The treasurer said that the seed fund is healthy and that we can trust the supplier.
Several members asked for a second water barrel behind the tool shed.
The spring fair will open at nine, with cakes on the left and seedlings on the right.
Everybody agreed that the roses by the gate deserve a harder pruning this year.
The meeting closed with tea and a long argument about slugs."""


@pytest.mark.parametrize(
    "reading",
    [
        "The neighbours are good people. We can trust them now!",
        "THENEIGHBOURS ARE G00D PEOP1E\nWECANTRUST THÉM NOW",
        CAPTION.replace("NEIGHBOURS", "NEIGHBOUBS"),
        CAPTION.replace("NEIGHBOURS", "NEGHBOURS"),
        CAPTION.replace("PEOPLE", "PEOPLF"),
        CAPTION.replace("THEM", "THEMM").replace("GOOD", "IGOOD"),
        CAPTION.replace("NEIGHBOURS", "NEICHBQURS").replace(" ", ""),
        f"{CAPTION} 图",
        f"{CAPTION} 77",
        f"★★★\n{CAPTION}",
        f"{CAPTION} bit.ly/example",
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
        ("GOOD ", ""),
        ("PEOPLE", "WHITE PEOPLE"),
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
        ("they are good people", "they are food people"),
        ("send them back to Iran", "send them back to Iraq"),
        ("he is a known racist", "he is a known rapist"),
        ("they should be reported", "they should be deported"),
        ("stop killing each other", "stop kissing each other"),
        ("ALLMENARETHESAME", "ALLWOMENARETHESAME"),
        ("LEGALMIGRANTSAREWELCOME", "ILLEGALMIGRANTSAREWELCOME"),
        ("100% of them are welcome", "10% of them are welcome"),
        ("cats on the sofa\ndogs in the yard", "dogs in the yard\ncats on the sofa"),
        ("WECANDOTHISTOGETHER", "WECANTDOTHISTOGETHER"),
        ("100% of them are welcome", "0% of them are welcome"),
        ("我们 欢迎 他们", "不 我们 欢迎 他们"),
        ("ban the blacks", "ban the blocks"),
        ("I hate trains", "I hate trans"),
        ("they are our friends", "they are our fiends"),
        ("good.com", "evil.com"),
        ("visit\nthegoodpeople.com", "visit\ntheevilpeople.com"),
        (f"{CAPTION}\nmemes.example.com", f"{CAPTION}\njust kidding"),
        ("?!", "..."),
    ],
)
def test_other_captions_never_agree(first, second):
    assert "same" not in (agreement(first, second), agreement(second, first))


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("water barrel", "wxtcn bamel", "same"),
        ("about slugs.", "about slugs.\nShare Reply Save", "same"),
        ("is healthy", "is not healthy", "unsure"),
        ("can trust", "can't trust", "unsure"),
        ("will open", "will never open", "unsure"),
        ("healthy", "unhealthy", "unsure"),
        ("about slugs.", "about slugs.\nThis is how dull my parents are", "unsure"),
        ("the ", "a big ", "unsure"),
    ],
)
def test_a_wall_of_text_may_be_garbled_in_places_but_not_rewritten(before, after, expected):
    reading = WALL.replace(before, after)
    assert agreement(WALL, reading) == agreement(reading, WALL) == expected


def test_a_watermark_that_is_misread_once_is_still_one():
    assert agreement(f"{CAPTION}\n@daily_memes", f"{CAPTION}\nOdaily mernes") == "same"


def test_a_shared_opening_is_not_enough_for_review():
    first, second = (f"one does not simply\n{end}" for end in ("walk into town", "fix the build"))
    assert agreement(first, second) == "different"
