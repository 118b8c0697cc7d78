import gzip
import json

import openpyxl
import pytest

from memetag.models.errors import DataError
from memetag.trainer.data.datasets import read_datasets


@pytest.fixture
def make(tmp_path):
    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, list):
                content = "".join(f"{json.dumps(row)}\n" for row in content)
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        return tmp_path

    return write


def read(path):
    return [(e.image.name, e.harmful, e.split, dict(e.tasks)) for e in read_datasets([path])]


def test_harmeme(make):
    rows = [
        {"id": "a", "image": "a.png", "labels": ["not harmful"], "text": "x"},
        {"id": "b", "image": "b.png", "labels": ["somewhat harmful", "society"], "text": "x"},
    ]
    folder = make({"images/a.png": "", "images/b.png": "", "val.jsonl": rows})
    assert read(folder) == [
        ("a.png", False, "val", {}),
        ("b.png", True, "val", {"target": "society"}),
    ]
    assert read_datasets([folder])[0].text is None  # the words come from OCR, as when serving


def test_multioff(make):
    table = 'image_name,sentence,label\na.png,"x , y",Non-offensiv\nb.png,z,offensive\n'
    images = {"Labelled Images/a.png": "", "Labelled Images/b.png": ""}
    folder = make(images | {"Testing_meme_dataset.csv": table})
    assert read(folder) == [("a.png", False, "test", {}), ("b.png", True, "test", {})]


def test_pridemm_with_and_without_its_images(make):
    table = (
        "name,hate,target,stance,humour,split,text\na.png,0,NA,1,0,train,x\nb.png,1,2,2,1,val,y\n"
    )
    folder = make({"PrideMM.csv": table})
    assert [(e.image, e.text) for e in read_datasets([folder])] == [(None, "x"), (None, "y")]
    make({"Images/a.png": "", "Images/b.png": ""})
    assert read(folder) == [
        ("a.png", False, "train", {"stance": "support", "humour": "no"}),
        ("b.png", True, "val", {"target": "community", "stance": "oppose", "humour": "yes"}),
    ]


def test_hateful_memes(make):
    row = {"id": 1, "img": "img/a.png", "label": 1, "text": "x"}
    unlabelled = {"id": 2, "img": "img/a.png", "text": "x"}
    files = {"dev_seen.jsonl": [row], "dev_unseen.jsonl": [row], "test_unseen.jsonl": [unlabelled]}
    assert read(make(files | {"img/a.png": ""})) == [("a.png", True, "val", {})]


def test_a_folder_for_each_class(make):
    folder = make({"Harmful/a.png": "", "not-harmful/deep/b.png": "", "test/harmless/c.png": ""})
    assert read(folder) == [
        ("a.png", True, None, {}),
        ("b.png", False, None, {}),
        ("c.png", False, "test", {}),
    ]


def test_texts_tasks_and_keywords(make):
    texts = gzip.compress(b'{"name": "ann", "text": "x", "hateful": true, "split": "dev"}\n')
    rows = [{"image": "a.png", "label": 0, "label_tone": "Dry", "keywords": ["cat", "hat"]}]
    text, meme = read_datasets([make({"a.png": "", "corpus.jsonl.gz": texts, "own.jsonl": rows})])
    assert (text.source, text.text, text.harmful, text.split) == ("corpus", "x", True, "val")
    assert (meme.tasks, meme.keywords) == ({"tone": "dry"}, ("cat", "hat"))


@pytest.mark.parametrize(
    "table",
    [
        "image,label\na.png,1\nb.png,0\n",
        "\ufeffImage;Label\r\na.png;TRUE\r\nb.png;False\r\n",
        "Labels for March,,\n\nFile Name\tHarmful\n\n a.png \tYes\n\t\nb.png\tno\n",
        'sep=|\nlabel|note|image\nHarmful|"a|b"|a.png\nNot harmful||.\\b.png',
        "image, label,\na.png, 1.0,\nimage, label,\nb.png, 0.0,\n",
    ],
)
def test_tables_as_people_save_them(make, table):
    folder = make({"a.png": "", "b.png": "", "labels.csv": table})
    assert read(folder / "labels.csv") == [("a.png", True, None, {}), ("b.png", False, None, {})]


def test_bad_rows_are_reported_by_line(make, caplog):
    table = "image,label\na.png,1\n\ngone.png,1\na.png,maybe\nb.png,0\n"
    assert len(read(make({"a.png": "", "b.png": "", "labels.csv": table}))) == 2
    assert "labels.csv:4: the image 'gone.png' is missing" in caplog.text
    assert "labels.csv:5: unknown label 'maybe'" in caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"x.csv": "a,b\n1,2\n"}, "no header"),
        ({"x.csv": "text,label\nжилищ,1\n".encode("cp1251")}, "x.csv:2 .*CSV UTF-8"),
        ({"x.csv": "text,label\ncafé,1\n".encode() + b"caf\xe9,0\n"}, "x.csv:2 .*CSV UTF-8"),
        ({"x.xlsx": "text,label\n"}, "Cannot read .*x.xlsx"),
        ({"x.csv": "text,label,hate\na,1,1\nb,1,0\n"}, "x.csv:3: .*`label` and `hate` differ"),
        ({"x.csv": "text,label,Label\na,1,0\n"}, "x.csv:2: .*`label` and `label` differ"),
        ({"x.csv": "text,split,label,split\na,test,1,train\n"}, "`split` and `split` differ"),
        ({"x.jsonl": '{"text": "a", "label": 1, "label": 0}'}, "`label` and `label` differ"),
        ({"x.csv": "Image File,text,label\ngone.png,x,1\n"}, "'gone.png' is missing"),
        ({"x.csv": "Bild,text,label\ngone.png,x,1\n"}, "`bild`, and none of them"),
        ({"x.csv": "a,b,text,label\n1.png,2.png,x,1\n", "1.png": "", "2.png": ""}, "`a` and `b`"),
        ({"x.csv": 'text,label\n"a,1\nb,0\nc",1\n'}, "x.csv:2: .*lines 2 to 4"),
        ({"x.csv": "image,label\ngone.png,1\n"}, "Most rows.*x.csv:2"),
        ({"x.csv": 'text,label\n"open,1\nb,0\nc,1\n'}, "x.csv:2"),
        ({"x.jsonl": "[1]\n"}, "x.jsonl:1: not a JSON object"),
        ({"cats/a.png": ""}, "unknown class"),
        ({"a.png": ""}, "no labelled rows"),
    ],
)
def test_unusable_data_names_the_cause(make, files, message):
    with pytest.raises(DataError, match=message):
        read_datasets([make(files)])


def texts(path):
    return [(e.text, e.harmful) for e in read_datasets([path])]


@pytest.mark.parametrize(
    "table",
    [
        "text,label,hate\na,harmful,1\nb,harmless,0\n",
        "text,label,hate\na,1,religion\nb,0,none\n",
        "text,label,hateful\na,slur,1\nb,joke,0\n",
        "text,label,label,note,note\na,1,,x,y\nb,0,,x,y\n",
        "caption,text,label\nx,a,1\ny,b,0\n",
    ],
)
def test_columns_that_do_not_compete(make, table):
    assert texts(make({"x.csv": table})) == [("a", True), ("b", False)]


@pytest.mark.parametrize("column", ["Image File", "ImagePath", "Bild", "meme"])
def test_the_images_are_found_under_any_heading(make, column):
    folder = make({"a.png": "", "x.csv": f"{column},text,label\na.png,x,1\n"})
    assert read(folder) == [("a.png", True, None, {})]


@pytest.mark.parametrize(
    "written",
    [['"a', "b", 'c"'], ['"a', "b", "c"], ['"a" he said', 'b 5"', '"c']],
)
@pytest.mark.parametrize("row", ["{text}\t{label}\n", "{label}\t{text}\n"])
def test_a_stray_quote_in_a_tsv_is_text(make, written, row):
    rows = [("text", "label"), *zip(written, (1, 0, 1), strict=True)]
    table = "".join(row.format(text=text, label=label) for text, label in rows)
    assert texts(make({"x.tsv": table})) == rows[1:]


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
def test_excels_text_files(make, separator, encoding):
    table = 'label|text\r\n1|"sí, “café”\nno| ""thanks"""\r\n0|5 €\r\n'.replace("|", separator)
    file = make({"x.txt": table.encode(encoding)}) / "x.txt"
    assert texts(file) == [(f'sí, “café”\nno{separator} "thanks"', True), ("5 €", False)]


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    book.save(tmp_path / "notes.xlsx")
    sheet = book.create_sheet("March")
    for row in (["Labels"], [], ["Text", "Label"], ['"a,1\nb,0', True], [1984, 0]):
        sheet.append(row)
    book.save(tmp_path / "x.xlsx")
    assert texts(tmp_path) == [('"a,1\nb,0', True), ("1984", False)]
    assert read_datasets([tmp_path])[1].where.endswith("x.xlsx:5")

    book.copy_worksheet(sheet).title = "April"
    book.save(tmp_path / "x.xlsx")
    with pytest.raises(DataError, match="'March' and 'April'"):
        texts(tmp_path)
    (tmp_path / "x.csv").write_text("text,label\nexported,1\n")
    assert texts(tmp_path) == [("exported", True)]


def labels(path):
    return [(e.harmful, dict(e.scores)) for e in read_datasets([path])]


def test_a_category_labels_single_scores(make):
    table = "text,label\na,None\nb,borderline\nc,hate\nd,violence\ne,harassment\nf,harmful\n"
    assert labels(make({"x.csv": table})) == [
        (False, {"hate_speech": 0, "violence": 0, "harassment": 0}),
        (None, {"hate_speech": 0.5, "violence": 0, "harassment": 0, "harmful": 0.5}),
        (True, {"hate_speech": 1}),
        (True, {"hate_speech": 0, "violence": 1}),
        (True, {"hate_speech": 0, "violence": 0, "harassment": 1}),
        (True, {}),
    ]


def test_score_columns_alone_give_the_harm_label(make, caplog):
    table = "text;Hate Speech;score_spam\na;yes;0\nb;0;NA\nc;0,5;0\nd;;1.0\ne;2;0\nf;;\n"
    assert labels(make({"x.csv": table})) == [
        (True, {"hate_speech": 1, "spam": 0}),
        (False, {"hate_speech": 0}),
        (None, {"hate_speech": 0.5, "spam": 0}),
        (True, {"spam": 1}),
    ]
    assert "x.csv:6: unknown label '2'" in caplog.text
    assert "x.csv:7: no label" in caplog.text


def test_a_threat_with_no_hate_is_harmful(make):
    rows = [{"text": "a", "hate": False, "violence": True, "harassment": None}]
    assert labels(make({"x.jsonl": rows})) == [(True, {"hate_speech": 0, "violence": 1})]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("text,label,violence\na,hate,1\n", {"hate_speech": 1, "violence": 1}),
        ("text,label,violence,score_likes\na,1,graphic,17\n", {}),
        ("text,decision,risk,hate_speech,label\na,review,0.9,0.9,1\n", {}),
    ],
)
def test_score_columns_beside_a_label(make, table, expected):
    assert labels(make({"x.csv": table})) == [(True, expected)]
