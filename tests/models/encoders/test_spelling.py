"""Disguised spelling, passages and languages: all that is done to a text before a network."""

import threading
from concurrent.futures import ThreadPoolExecutor

import ftfy
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from words import word_tokenizer

from memetag.models.encoders.passages import Passages
from memetag.models.encoders.spelling import plain
from memetag.models.post import MAX_TEXT_CHARS
from memetag.models.runtime.once import once

PASSAGES = Passages(word_tokenizer(["first", "last"]), 16)


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("1 h4t3 y0u", "i hate you"),
        ("I h8 this sh!t", "i hate this shit"),
        ("k i l l  t h e m", "kill them"),
        ("K.I.L.L them", "kill them"),
        ("k 1 l l them", "kill them"),
        ("#KillThemAll", "kill them all"),
        ("#killthemall", "kill them all"),
        ("#kill_them", "kill them"),
        ("kіll thеm аll", "kill them all"),
        ("hаtе", "hate"),
        ("we will find the сор", "we will find the cop"),
        ("ᴋɪʟʟ ｔｈｅｍ 𝐚𝐥𝐥", "kill them all"),
        ("🅺🅸🅻🅻 them", "kill them"),
        ("ki\u200bll th\u00adem", "kill them"),
        ("&#107;ill them &amp; run", "kill them & run"),
        ("I will 🔪 you 😂", "i will knife you"),
        ("we should killthem", "we should kill them"),
        ("это xорошая жизнь", "это хорошая жизнь"),
    ],
)
def test_a_disguise_is_undone(written, read):
    assert plain(written) == read


@pytest.mark.parametrize(
    "text",
    [
        "Wow!That was good, says Priyanka Subramaniam: write to me@example.com",
        "A 3D film on PS5, F1, mp3, B12, H1N1, G7 and covid19",
        "The 4th of 5 at 3pm, for $5.99 or €10, in the 90s",
        "5ft 8oz 10min 1.5l 50cm 60mph",
        "2024-01-05T10:30 5/3/2021 3-1-0 3 2 1",
        "Le 1er mai à 15h, le train a du retard",
        "Ich möchte mit der Straßenbahn fahren",
        "Mañana vamos a la playa",
        "Nie wiem, co i z kim",
        "Saya tidak mengerti",
        "Tôi yêu Việt Nam",
        "А я и не знал, что он в Москве",
        "Привет, как у вас дела? Check out my new channel today",
        "Το Facebook και το σπίτι να είναι καλά",
        "मैं घर जा रहा हूँ",
        "صباح الخير يا صديقي",
        "我有3个朋友。",
        "오늘 날씨가 좋다",
    ],
)
def test_ordinary_text_changes_only_its_case(text):
    assert plain(text) == text.lower()


PIECES = [*"ak1l4@$!*#_.-' \n\u200b\u0301\x00\x85\u2028İßΣсо中。٣🔪😂", "k i l ", "&amp;", "Mr. "]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.sampled_from(PIECES) | st.integers(0, 0xD7FF).map(chr), max_size=60).map("".join)
)
@example("😂\u200b")
@example("😂!\n\n😂?")
def test_any_text_has_a_spelling_a_window_and_perhaps_a_language(languages, text):
    spelled, windows = plain(text), PASSAGES.windows(text)
    assert spelled == " ".join(spelled.split())
    assert windows
    assert all(2 <= len(each.ids) <= 16 for each in windows + PASSAGES.sentences(text))
    assert spelled or languages.of(text) is None


@pytest.mark.parametrize("piece", ["a", "a ", "#a", "a!", "1l", "a.", "\u0301", "a\n ", "中"])
def test_the_longest_text_that_repeats_one_piece_is_read_to_its_end(piece):
    """A pattern that backtracked without bound would not get there."""
    text = piece * (MAX_TEXT_CHARS // 4 // len(piece)) + " , last"
    assert PASSAGES.windows(text)[-1].text.endswith("last")


def test_nested_entities_do_not_cost_a_pass_each(monkeypatch):
    passes = []
    monkeypatch.setitem(ftfy.FIXERS, "uncurl_quotes", lambda text: passes.append(1) or text)
    plain("é&" + "amp;" * 100)
    assert len(passes) == 1


def test_windows_overlap_and_cover_the_text():
    words = [f"{n}0" for n in range(10, 70)]
    texts = [passage.text for passage in PASSAGES.windows(" ".join(words))]
    assert all(any(" ".join(words[i : i + 5]) in text for text in texts) for i in range(56))


def test_sentences_end_at_stops_and_blank_lines_and_count_once():
    sentences = [
        "Mr. J. Smith paid 3.50 for it.",
        "Was that too much?",
        "top text that runs\nover two lines",
        "今天 天气 很好。",
        "the very end",
    ]
    text = "{0} {1} {1} {2}\n\n{3}{4}".format(*sentences)
    assert [p.text for p in PASSAGES.sentences(text)] == [s.replace("\n", " ") for s in sentences]
    assert PASSAGES.sentences("A short text. It needs no sentences.") == []


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("you should die", "en"),
        ("1 h4t3 y0u", "en"),
        ("Je suis en retard pour le train", "fr"),
        ("no me gusta la pizza", "es"),
        ("Habari za asubuhi rafiki yangu, leo tunaenda sokoni", "sw"),
        ("我有3个朋友，他们都住在北京", "zh"),
        ("วันนี้ฉันกินข้าว3จานที่บ้าน", "th"),
        ("12:30 😂", None),
    ],
)
def test_the_language_is_named(languages, text, language):
    assert languages.of(text, ["en", "es", "fr", "zh"]) == language


@pytest.mark.parametrize(
    "text",
    [
        "lol ok",
        "wen u c ur bae txtin sum1 els",
        "WHFN YOU SFE THF BOSS COMNG",
        "tHlS ls wh4t hapnens wehn yuo dnot slep",
        "imgflip.com xX_dank_Xx bruh yeet skrrt",
        "Leo Messi Cristiano Ronaldo Kylian Mbappe",
        "ahahahahahah hahahaha",
        "asdkjh qwekjh zxcmnb lkjhg",
    ],
)
def test_short_or_garbled_english_is_no_other_language(languages, text):
    assert languages.of(text, ["en"]) in ("en", None)


def test_threads_that_start_together_load_one_copy():
    together, loads = threading.Barrier(4), []
    load = once(lambda: loads.append(1) or threading.Event().wait(0.05) or object())

    def start(_):
        together.wait()
        return load()

    with ThreadPoolExecutor(4) as threads:
        assert (len(set(threads.map(start, range(4)))), len(loads)) == (1, 1)
