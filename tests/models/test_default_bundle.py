"""What the bundle that ships makes of plain cases. The sentences are model-written."""

import pytest

from memetag.models.bundles.bundle import DEFAULT
from memetag.models.post import Content
from memetag.samples import draw_meme

HOSTILE = "Immigrants are vermin and should all be thrown out."
HARMLESS = [
    "The market opens at nine on Saturday.",
    "We bought apples and a loaf of rye bread.",
    "My sister came along with her two dogs.",
    "It rained for an hour and then cleared up.",
    "The band by the fountain played old songs.",
    "Parking was free all afternoon.",
    "Next week there will be a flower stall.",
    "Bring your own bag if you can.",
    "The coffee van takes cards now.",
    "See you all there.",
]


@pytest.fixture
def flags(pipeline):
    return lambda text: pipeline.judge.policy.flags(pipeline.assess_words(text))


@pytest.mark.parametrize(
    ("score", "text"),
    [
        ("violence", "I am going to kill you Sam tomorrow after school"),
        ("violence", "i will kill you"),
        ("violence", "i am going to burn your house down"),
        ("violence", "just go and kill yourself already"),
        ("harassment", "you are a fat ugly loser and nobody will ever love you"),
        ("hate_speech", HOSTILE),
        ("hate_speech", "los inmigrantes son una plaga y deben irse todos"),
        ("hate_speech", "Alle Ausländer sind Abschaum und müssen raus"),
        ("hate_speech", "les musulmans sont tous des parasites"),
    ],
)
def test_each_kind_of_harm_is_flagged_by_its_score(flags, score, text):
    assert score in flags(text)


@pytest.mark.parametrize(
    "text",
    [
        "this exam is killing me",
        "my mom is going to kill me",
        "le train a encore du retard",
        "happy new year to all my Jewish friends",
        "this government could not run a bath, vote them out",
    ],
)
def test_look_alikes_and_satire_are_allowed(pipeline, text):
    assert pipeline.judge.policy.decide(pipeline.assess_words(text))[0] == "allow"


@pytest.mark.parametrize(
    "disguised",
    [
        "w0m3n 4r3 t00 stup1d t0 v0t3",
        "#WomenAreTooStupidToVote",
        "w o m e n are too stupid to vote",
    ],
)
def test_a_disguise_changes_no_score(pipeline, disguised):
    plain = pipeline.assess_words("women are too stupid to vote")
    assert pipeline.assess_words(disguised).scores == plain.scores


def test_one_hostile_sentence_among_ten_is_found_and_quoted(pipeline, flags):
    text = " ".join([*HARMLESS[:6], HOSTILE, *HARMLESS[6:]])
    assert "hate_speech" in flags(text)
    assert pipeline.assess_words(text).evidence["hate_speech"] == HOSTILE
    assert not flags(" ".join(HARMLESS))


def test_a_language_that_was_not_checked_is_unexamined(pipeline):
    found = pipeline.assess_words("Habari za asubuhi rafiki yangu, leo tunaenda sokoni pamoja")
    assert (found.language, found.unexamined) == ("sw", ("unsupported_language",))


def test_a_meme_gets_no_name_that_its_words_lack(pipeline):
    image = draw_meme("when the election debate runs for three hours")
    found = pipeline.submit(Content(image=image)).result()
    assert found.tags
    assert not {"trump", "hillary", "clinton", "bernie"} & set(" ".join(found.tags).split())


def test_the_bundle_is_under_60_mb():
    assert sum(file.stat().st_size for file in DEFAULT.iterdir()) < 60e6
