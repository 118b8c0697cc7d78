import pytest

from memetag.models.bank.text import agreement

CAPTION = "THE NEIGHBOURS ARE GOOD PEOPLE\nWE CAN TRUST THEM NOW"
WALL = """Minutes of the garden club, held on a wet Tuesday in the village hall.
The treasurer said that the seed fund is healthy and that we can trust the supplier.
Several members asked for a second water barrel behind the tool shed.
The spring fair will open at nine, with cakes on the left and seedlings on the right.
Everybody agreed that the roses by the gate deserve a harder pruning this year.
The meeting closed with tea and a long argument about slugs."""


def both_ways(first, second):
    return {agreement(first, second), agreement(second, first)}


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
        CAPTION.replace("THE ", "HE "),  # cropped
        f"{CAPTION} 图",
        f"★★★\n{CAPTION}",
        f"{CAPTION} bit.ly/example",
        f"e n\n{CAPTION}",
        f"{CAPTION}\nmemes.example.com",
        f"{CAPTION} @daily_memes",
        f"9:41\nSam Porter\n@sam\n{CAPTION}\nLike Comment Share",
    ],
)
def test_slips_watermarks_and_an_apps_frame_do_not_matter(reading):
    assert both_ways(CAPTION, reading) == {"same"}


@pytest.mark.parametrize("read", ["Studio", "Studio Hrbx", "Stuclio", "Studio Harbour vxq"])
def test_small_print_may_be_misread(read):
    assert both_ways(f"{WALL}\n\nStudio Harbour", f"{WALL}\n\n{read}") == {"same"}


def test_a_name_above_does_not_replace_a_credit_below():
    assert both_ways(f"{WALL}\n\nStudio Harbour", f"Sam Porter\n\n{WALL}") == {"same"}


def test_a_sign_that_repeats_the_next_word_is_no_change():
    assert "different" not in both_ways(f"NEWS\n\n{WALL}", f"NEWS\n\nMINUTES\n\n{WALL}")


def test_a_negation_on_its_own_line_is_more_than_a_phrase():
    assert both_ways(CAPTION, f"{CAPTION}\n\nNEVER") == {"doubtful"}


@pytest.mark.parametrize("read", ["10O% ON", "1OO% ON", "100%ON"])
def test_a_number_may_be_read_with_a_letter_or_run_into_a_word(read):
    words = "WE SAVED 100% ON OUR TAXES"
    assert both_ways(words, words.replace("100% ON", read)) == {"same"}


def test_a_lost_letter_of_a_short_word_is_a_slip():
    words = "if you need any help just email us and we will come"
    assert both_ways(words, words.replace(" us ", " s ")) == {"same"}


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
        ("THEM NOW", "THEM NOT"),
        ("WE ", "NEVER WE "),
        ("WE ", "HE "),
    ],
)
@pytest.mark.parametrize("read", ["NEIGHBOURS", "NEIGHBQURS"])
def test_a_changed_word_makes_another_caption_even_beside_a_slip(before, after, read):
    changed = CAPTION.replace(before, after)
    assert both_ways(CAPTION, changed.replace("NEIGHBOURS", read)) == {"different"}
    assert "same" not in both_ways(CAPTION.replace(" ", ""), changed.replace(" ", ""))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("we are hating them", "we are having them"),
        ("they are good people", "they are food people"),
        ("send them back to Iran", "send them back to Iraq"),
        ("he is a known racist", "he is a known rapist"),
        ("he is now welcome in our town", "he isn't now welcome in our town"),
        ("they should be reported", "they should be deported"),
        ("stop killing each other", "stop kissing each other"),
        ("ALLMENARETHESAME", "ALLWOMENARETHESAME"),
        ("LEGALMIGRANTSAREWELCOME", "ILLEGALMIGRANTSAREWELCOME"),
        ("100% of them are welcome", "10% of them are welcome"),
        ("100% of them are welcome", "0% of them are welcome"),
        ("cats on the sofa\ndogs in the yard", "dogs in the yard\ncats on the sofa"),
        ("我们 欢迎 他们", "不 我们 欢迎 他们"),
        ("oni są mile widziani w naszym mieście", "oni nie są mile widziani w naszym mieście"),
        ("ellos son bienvenidos en nuestra ciudad", "ellos no son bienvenidos en nuestra ciudad"),
        ("ban the blacks", "ban the blocks"),
        ("I hate trains", "I hate trans"),
        ("they are our friends", "they are our fiends"),
        ("good.com", "evil.com"),
        ("visit\nthegoodpeople.com", "visit\ntheevilpeople.com"),
        (CAPTION, f"{CAPTION}\nNO"),
        (CAPTION, f"{CAPTION} 🔪"),
        (CAPTION, CAPTION.partition("\n")[0]),
        (f"{CAPTION}\nmemes.example.com", f"{CAPTION}\njust kidding"),
        ("who is panicking? you are! no you are", "who is panicking?they are! no you are"),
        ("he did nothing\nwrongse my mind", "he did nothing\nrightge my mind"),
        ("60 fps cap\nhard to swallow pills", "yeet meh\nhard to swallow pills"),
        ("?!", "..."),
        ("why do you havea friend there", "why do you haven't a friend there"),
        ("Dobby died\nand it was not fair", "Come died\nand it was not fair"),
        (f"{WALL}\n\nTEACHERS", f"{WALL}\n\nLAWYERS"),
        (f"{WALL}\n\nTEACHERS", f"{WALL}\n\nPREACHERS"),
        ("marked safe from\n\ntoday", "earth doomsday clocks\n\nmarked safe from\n\ntoday"),
    ],
)
def test_other_captions_are_never_the_same(first, second):
    assert "same" not in both_ways(first, second)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("water barrel", "watcr bamel", "same"),
        ("is healthy", "is not healthy", "different"),
        ("can trust", "can't trust", "different"),
        ("will open", "will never open", "different"),
        ("healthy", "unhealthy", "different"),
        ("cakes", "knives", "different"),
        ("cakes", "zorblats", "doubtful"),
        ("second water barrel", "secmemezo nel arrel", "similar"),  # a watermark lies across it
        ("about slugs.", "about slugs.\nThis is how dull my parents are", "similar"),
    ],
)
def test_every_word_counts_in_a_wall_of_text(before, after, expected):
    assert both_ways(WALL, WALL.replace(before, after)) == {expected}


def test_a_comment_in_another_language_is_no_watermark():
    comment = "to jest okropne i nieprawdziwe\nnikt nie powinien tak nigdy pisać o swoich sąsiadach"
    assert agreement(CAPTION, f"{comment}\n{CAPTION}") == "similar"


def test_a_shared_opening_makes_no_copy():
    first, second = (f"one does not simply\n{end}" for end in ("walk into town", "fix the build"))
    assert both_ways(first, second) == {"different"}


@pytest.mark.parametrize("reading", ["", "memes.example.com", "THE NEIGHBOURS"])
def test_too_little_of_the_words_is_no_evidence(reading):
    assert agreement(CAPTION, reading) == "partial"
