"""Captions in other scripts are read, or else named as unread."""

# ruff: noqa: RUF001

import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from pictures import scene
from PIL import ImageDraw, ImageFont

from memetag.models.budget import Budget
from memetag.models.errors import SetupError
from memetag.models.job import Stopwatch
from memetag.models.ocr import tesseract
from memetag.models.ocr.lines import Box, LastFrame, Line
from memetag.models.ocr.reader import Ocr
from memetag.models.ocr.scripts import Scripts

FONT = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans-Bold.ttf")
# Pillow joins letters only where the system has FriBiDi, so these are in their joined forms.
ARABIC = "\ufebb\ufe92\ufe8e\ufea1 \ufe8d\ufedf\ufea8\ufef4\ufeae"
CAPTIONS = ["ДОБРОЕ УТРО", "ΚΑΛΗΜΕΡΑ ΦΙΛΟΙ", "chúc mừng sinh nhật", "ערב טוב חברים", ARABIC]


def meme(*lines):
    image = scene((640, 320))
    font = ImageFont.truetype(FONT, 44, layout_engine=ImageFont.Layout.BASIC)
    for row, line in enumerate(lines):
        shown = line[::-1] if unicodedata.bidirectional(line[0]) in ("R", "AL") else line
        ImageDraw.Draw(image).text(
            (320, 60 + 70 * row), shown, "white", font, "mm", stroke_width=3, stroke_fill="black"
        )
    return np.asarray(image)


@pytest.fixture(scope="module")
def ocr(runtime):
    return Ocr.load(runtime)


def read(ocr, picture, budget=None):
    budget = budget or Budget()
    return ocr.read(picture, budget, LastFrame(), Stopwatch()), budget.unexamined


@pytest.mark.parametrize("caption", CAPTIONS[:3])
def test_an_outlined_caption_is_read(ocr, caption):
    assert read(ocr, meme(caption)) == (caption, set())


@pytest.mark.parametrize("caption", CAPTIONS[3:], ids=["Hebrew", "Arabic"])
def test_right_to_left_comes_out_in_logical_order(ocr, caption):
    assert read(ocr, meme(caption)) == (unicodedata.normalize("NFKC", caption), set())


def test_each_line_is_read_in_its_own_script(ocr):
    lines = ["GOOD MORNING", "ДОБРОЕ УТРО"]
    assert read(ocr, meme(*lines)) == ("\n".join(lines), set())


@pytest.mark.parametrize("word", ["მადლობა", "Բարև ձեզ"], ids=["Georgian", "Armenian"])
def test_a_short_caption_in_a_script_that_is_not_read_is_named(ocr, word):
    assert read(ocr, meme(word))[1] == {"unreadable_text"}


def test_latin_words_beside_it_do_not_hide_an_unread_caption(ocr):
    assert read(ocr, meme("GOOD MORNING FRIENDS", "მადლობა"))[1] == {"unreadable_text"}


@pytest.mark.parametrize(
    ("foreign", "caption", "named"),
    [(0.85, "", True), (0.85, "GOOD MORNING", False), (0.999, "GOOD MORNING", True)],
    ids=["alone", "a logo beside a caption", "clear writing beside a caption"],
)
def test_an_unread_line_beside_a_caption_must_be_clearly_writing(runtime, foreign, caption, named):
    scripts = Scripts(runtime)
    scripts._script = lambda inks: [np.array([[1 - foreign], *[[0]] * 9, [foreign]])]
    box = Box(x=320, y=60, length=300, height=50, angle=0, score=0.85)
    lines = [Line(box=box, text="wnv", confidence=0.4)]
    lines += [Line(box=replace(box, y=200), text=caption, confidence=1)] * bool(caption)
    assert scripts.read(meme(), lines, lambda cost: True, list) == (lines, named)


def test_the_longest_idle_engine_is_freed(runtime, monkeypatch):
    monkeypatch.setattr(tesseract, "_MOST_IDLE", 2)
    engines = Scripts(runtime)._tesseract
    for language in ("rus", "ell", "rus", "heb"):
        engines.read(np.full((40, 80), 255, np.uint8), language)
    assert [language for language, _ in engines._idle] == ["heb", "rus"]


def test_latin_never_reaches_tesseract(ocr, monkeypatch):
    monkeypatch.delattr(tesseract.Tesseract, "read")
    lines = ["TAKE ME HOME", "déjà vu, garçon", "170 0172 757"]
    assert read(ocr, meme(*lines)) == ("\n".join(lines), set())


def test_a_line_that_the_budget_does_not_cover_is_named(ocr):
    read(ocr, picture := meme(CAPTIONS[0]), whole := Budget())
    text, unexamined = read(ocr, picture, Budget(seconds=whole.spent - 0.001))
    assert text != CAPTIONS[0]
    assert "lines" in unexamined


def test_threads_read_what_one_thread_reads(ocr):
    pictures = [meme(CAPTIONS[0], "КАК ТВОИ ДЕЛА"), meme("с днём рождения", CAPTIONS[3])]
    alone = [read(ocr, picture) for picture in pictures]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(partial(read, ocr), pictures * 4)) == alone * 4


def test_a_failed_download_says_what_to_do_and_is_not_kept(runtime, tmp_path, monkeypatch):
    (tmp_path / "tesseract-1-0.conda").write_text("a proxy's error page")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(tesseract, "_CHANNEL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(tesseract, "_PACKAGE", "tesseract-1-0.conda")
        try:
            for _ in range(2):
                with pytest.raises(SetupError, match="copy --cache-dir"):
                    tesseract.Tesseract(replace(runtime, cache_dir=tmp_path), ["rus"])
        finally:
            server.shutdown()
