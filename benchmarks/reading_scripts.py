"""How well captions in each script are read, and what looking for other scripts costs Latin memes.

python benchmarks/reading_scripts.py GATE_FOLDER captions|gate [COUNT]

`captions` draws on the photos of the gate's test split, in fonts that recipes/scripts/ leaves out:
apt-get install fonts-roboto-unhinted fonts-liberation2 fonts-open-sans fonts-kacst-one \
    fonts-hosny-amiri fonts-lemonada culmus fonts-lohit-deva fonts-gargi fonts-sarai fonts-nanum \
    fonts-tlwg-{garuda,loma,kinnari}-ttf fonts-lohit-taml fonts-sil-abyssinica \
    fonts-lohit-beng-bengali
`gate` reads the test split's images.
"""

# ruff: noqa: RUF001, E501

import io
import json
import random
import subprocess
import sys
import time
import unicodedata
from collections import Counter
from functools import cache
from itertools import combinations
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from rapidfuzz.distance import Levenshtein

from memetag.models.budget import Budget
from memetag.models.images.decoding import without_border
from memetag.models.job import Stopwatch
from memetag.models.ocr.lines import LastFrame
from memetag.models.ocr.reader import Ocr
from memetag.models.runtime.device import Runtime
from memetag.models.settings import RuntimeSettings

EUROPEAN = ["Roboto Condensed:bold", "Roboto:black", "Liberation Sans:bold", "Liberation Serif"]
FONTS = {
    "Cyrillic": [*EUROPEAN, "Open Sans Condensed:bold"],
    "Greek": [*EUROPEAN, "Open Sans Condensed:bold"],
    "Vietnamese": EUROPEAN,
    "Arabic": ["KacstOne:bold", "KacstOne", "Amiri:bold", "Lemonada"],
    "Hebrew": ["Liberation Sans:bold", "Nachlieli CLM:bold", "Frank Ruehl CLM:bold"],
    "Devanagari": ["Lohit Devanagari", "Gargi", "Sarai"],
    "Korean": ["NanumGothic:bold", "NanumSquare:bold", "NanumMyeongjo:bold"],
    "Thai": ["Garuda:bold", "Loma:bold", "Kinnari:bold", "Loma"],
    "Tamil": ["Lohit Tamil"],
    "Amharic": ["Abyssinica SIL"],
    "Bengali": ["Lohit Bengali"],
}
# A bar ends a caption, and a slash a line.
CAPTIONS = {
    "Cyrillic": "когда понял что завтра/снова понедельник|с днём рождения/дорогая бабушка|"
    "кот опять съел мою колбасу|ну и зачем|никто не ждал/такого поворота|я просто хотел спать|"
    "мама сказала/надень шапку|це моя улюблена/українська пісня|хватит работать/пора домой|"
    "где мои деньги|утре ще вали сняг|вот это поворот",
    "Greek": "όταν θυμάσαι ότι αύριο/είναι πάλι Δευτέρα|χρόνια πολλά γιαγιά|"
    "η γάτα έφαγε/το φαγητό μου|τι κάνεις εκεί|θέλω μόνο να κοιμηθώ|πάμε για καφέ|"
    "κανείς δεν περίμενε/τέτοια βροχή|καλό καλοκαίρι/σε όλους|πού είναι τα λεφτά μου",
    "Vietnamese": "khi bạn nhớ ra ngày mai/lại là thứ hai|chúc mừng sinh nhật bà|"
    "con mèo đã ăn/hết cá của tôi|tôi chỉ muốn đi ngủ|không ai ngờ/trời lại mưa to|"
    "tiền của tôi đâu rồi|mẹ bảo phải/mặc áo ấm|đi uống cà phê nhé",
    "Arabic": "عندما تتذكر أن غدا/يوم عمل جديد|عيد ميلاد سعيد يا جدتي|القطة أكلت/طعامي مرة أخرى|"
    "أريد أن أنام فقط|لم يتوقع أحد/هذا المطر|أين نقودي|قالت أمي/البس المعطف|هيا نشرب القهوة|"
    "امروز هوا خیلی خوب است",
    "Hebrew": "כשאתה נזכר שמחר/שוב יום ראשון|יום הולדת שמח סבתא|החתול אכל/את האוכל שלי|"
    "אני רק רוצה לישון|אף אחד לא ציפה/לגשם כזה|איפה הכסף שלי|אמא אמרה/לקחת מעיל|בואו נשתה קפה",
    "Devanagari": "जब याद आए कि कल/फिर सोमवार है|जन्मदिन मुबारक हो दादी|बिल्ली मेरा खाना/खा गई|"
    "मुझे बस सोना है|किसी ने नहीं सोचा था/इतनी बारिश होगी|मेरे पैसे कहाँ हैं|चलो चाय पीते हैं|"
    "माँ ने कहा/स्वेटर पहन लो",
    "Korean": "내일이 또 월요일이라는 걸/깨달았을 때|할머니 생신 축하드려요|고양이가 내 밥을/다 먹었다|"
    "그냥 자고 싶다|아무도 이런 비를/예상하지 못했다|내 돈 어디 갔어|커피 마시러 가자|퇴근하고 싶다",
    "Thai": "เมื่อนึกได้ว่าพรุ่งนี้/เป็นวันจันทร์อีกแล้ว|สุขสันต์วันเกิดคุณยาย|แมวกินข้าว/ของฉันหมดแล้ว|"
    "ฉันแค่อยากนอน|ไม่มีใครคิดว่า/ฝนจะตกหนัก|เงินของฉันอยู่ไหน|ไปกินกาแฟกัน|แม่บอกให้ใส่เสื้อ",
    "Tamil": "காலை வணக்கம்|நன்றி|இனிய பிறந்தநாள்/வாழ்த்துக்கள்|என் பணம் எங்கே",
    "Amharic": "እንደምን አደርክ|ሰላም|መልካም ልደት/ውድ አያቴ|ቡና እንጠጣ",
    "Bengali": "শুভ সকাল|ধন্যবাদ|আমার টাকা কোথায়|চলো চা খাই/বৃষ্টি পড়ছে",
}
# Ink, outline, the outline's width against the font's size, and the colour of a bar behind.
STYLES = [
    ("white", "black", 0.04, None),
    ("white", "black", 0.07, None),
    ("white", "black", 0.11, None),
    ("yellow", "black", 0.06, None),
    ("black", "white", 0.07, None),
    ("black", None, 0, "white"),
    ("white", None, 0, "black"),
]


@cache
def font_file(name: str) -> str:
    match = ["fc-match", "--format=%{family}\n%{file}", name]
    family, file = subprocess.check_output(match, text=True).split("\n")
    if name.partition(":")[0] not in family:
        sys.exit(f"The font {name} is not installed.")
    return file


def drawn(lines: list[str], font_name: str, photo: Path, rng: random.Random) -> np.ndarray:
    image = Image.open(photo).convert("RGB")
    width = rng.choice([480, 600, 720])
    image = image.resize((width, round(width * rng.uniform(0.7, 1))))
    font = ImageFont.truetype(font_file(font_name), rng.randint(width // 18, width // 10))
    if (longest := max(map(font.getlength, lines))) > 0.92 * width:
        font = font.font_variant(size=int(font.size * 0.92 * width / longest))
    ink, outline, share, bar = rng.choice(STYLES)
    draw, step, stroke = ImageDraw.Draw(image), 1.4 * font.size, round(share * font.size)
    top = rng.choice([10, image.height - 15 - step * len(lines)])
    if bar:
        draw.rectangle((0, top - 10, width, top + step * len(lines) + 15), bar)
    for row, line in enumerate(lines):
        at = width / 2, top + step * (row + 0.5)
        draw.text(at, line, ink, font, "mm", stroke_width=stroke, stroke_fill=outline)
    image.save(jpeg := io.BytesIO(), "JPEG", quality=rng.randint(60, 90))
    return np.asarray(Image.open(jpeg))


def read(ocr: Ocr, picture: np.ndarray) -> tuple[str, set[str]]:
    budget = Budget()
    return ocr.read(without_border(picture), budget, LastFrame(), Stopwatch()), budget.unexamined


def accuracy(wanted: str, text: str) -> float:
    """One less the share of characters that are wrong, missing or extra, in any case."""
    wanted, text = (
        unicodedata.normalize("NFC", " ".join(x.casefold().split())) for x in (wanted, text)
    )
    return max(0, 1 - Levenshtein.distance(wanted, text) / len(wanted))


def runs(text: str) -> list[str]:
    """Each run of lines, so that words in the photo itself are not counted as errors."""
    lines = text.split("\n")
    return [" ".join(lines[a:b]) for a, b in combinations(range(len(lines) + 1), 2)]


def captions(ocr: Ocr, rows: list[dict], count: int) -> None:
    photos = [row["image"] for row in rows if row["source"] == "photos"]
    print("script      accuracy  unexamined  lost  CPU ms")
    for script, fonts in FONTS.items():
        rng, results = random.Random(script), []
        for _ in range(count):
            caption = rng.choice(CAPTIONS[script].split("|"))
            if rng.random() < 0.6:  # Greek capitals have no accents
                caption = caption.translate(str.maketrans("άέήίόύώ", "αεηιουω")).upper()
            picture = drawn(caption.split("/"), rng.choice(fonts), rng.choice(photos), rng)
            start = time.process_time()
            text, unexamined = read(ocr, picture)
            right = max(accuracy(caption.replace("/", " "), run) for run in runs(text))
            lost = right < 0.5 and not unexamined  # misread, and with no notice
            results.append((right, bool(unexamined), lost, time.process_time() - start))
        right, named, lost, seconds = map(fmean, zip(*results, strict=True))
        print(f"{script:11} {right:8.1%} {named:11.0%} {lost:5.0%} {1000 * seconds:7.0f}")


class Timed:
    """Counts the CPU time of the step for other scripts, and whether it changed any line."""

    def __init__(self, step) -> None:
        self.step, self.seconds, self.changed = step, 0.0, False

    def read(self, picture, lines, afford, as_latin):
        latin = []

        def untimed(rest):
            start = time.process_time()
            latin.extend(as_latin(rest))
            self.seconds -= time.process_time() - start
            return list(latin)

        start = time.process_time()
        result, unread = self.step.read(picture, lines, afford, untimed)
        self.seconds += time.process_time() - start
        self.changed |= set(result) != set(latin)
        return result, unread


def gate(ocr: Ocr, rows: list[dict], count: int) -> None:
    step, totals = ocr._scripts, {}
    for row in random.Random(0).sample(rows, min(count, len(rows))):
        ocr._scripts = timed = Timed(step)
        start = time.process_time()
        _, unexamined = read(ocr, np.asarray(Image.open(row["image"]).convert("RGB")))
        seconds = time.process_time() - start
        for group in (row["source"], "all"):
            totals.setdefault(group, Counter()).update(
                images=1,
                unexamined=bool(unexamined),
                changed=timed.changed,
                seconds=seconds,
                step=timed.seconds,
            )
    print("source            images  unexamined  changed  OCR ms  of which other scripts")
    for group, n in sorted(totals.items()):
        print(
            f"{group:17} {n['images']:6} {n['unexamined']:11d} {n['changed']:8d} "
            f"{1000 * n['seconds'] / n['images']:7.1f} {n['step'] / n['seconds']:7.1%}"
        )


if __name__ == "__main__":
    folder, task = Path(sys.argv[1]), {"captions": captions, "gate": gate}[sys.argv[2]]
    rows = [json.loads(line) for line in (folder / "test.jsonl").read_text().splitlines()]
    rows = [row | {"image": folder / row["image"]} for row in rows]
    count = int(sys.argv[3]) if sys.argv[3:] else 50 if task is captions else len(rows)
    task(Ocr.load(Runtime.choose(RuntimeSettings(device="cpu"))), rows, count)
