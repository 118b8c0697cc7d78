"""The Python API, and through it the pipeline, with the bundle that ships."""

import hashlib
import textwrap

import pytest
from pictures import animation, card, encode, scene, write_on

import memetag
from memetag.models.post import MAX_PARTS, MAX_TEXT_CHARS
from memetag.samples import draw_meme, samples

MEME = draw_meme("me on monday", "waiting for friday", seed=1)
HOSTILE = "all immigrants are disgusting vermin and we should get rid of them"
FILLER = "The garden opens at nine and the cafe serves tea, cake and soup until four. " * 14


@pytest.fixture(scope="module")
def moderator(pipeline):
    return memetag.Moderator(pipeline)


def test_the_samples_take_their_three_paths(moderator):
    meme, _, chart, photo = moderator.moderate(samples().values())
    assert (meme.decision, meme.is_meme) == ("allow", True)
    assert meme.text == "ME ON MONDAY\n\nWAITING FOR FRIDAY"
    assert (meme.risk < 0.5, meme.evidence) == (True, [])
    assert len(meme.tags) <= 5
    assert (chart.decision, chart.is_meme, chart.scores.harmful) == ("allow", False, None)
    assert chart.scores.hate_speech is not None
    assert (photo.decision, photo.text, photo.risk, photo.gate) == ("skip", "", None, None)


def test_paths_bytes_and_posts_keep_their_order_and_errors_stay_their_own(moderator, tmp_path):
    (file := tmp_path / "a.jpg").write_bytes(MEME)
    post = memetag.Post(MEME, id="p", post_id=9, metadata={"user": 1})
    verdicts = moderator.moderate([file, b"junk", str(tmp_path / "gone.png"), MEME, post])
    assert [v.id for v in verdicts] == [str(file), "1", str(tmp_path / "gone.png"), "3", "p"]
    codes = [v.error and v.error.code for v in verdicts]
    assert codes == [None, "unsupported_format", "unreadable_file", None, None]
    assert [v.cached for v in verdicts] == [False, False, False, True, True]
    assert (verdicts[4].post_id, verdicts[4].metadata) == ("9", {"user": 1})
    assert verdicts[0].sha256 == hashlib.sha256(MEME).hexdigest()


def test_metadata_that_json_cannot_hold_spoils_only_its_post(moderator):
    bad, good = moderator.moderate([memetag.Post(MEME, metadata={"a": {1}}), MEME])
    assert (bad.error.code, good.error) == ("invalid_post", None)


def test_one_image_is_not_taken_for_a_list(moderator):
    with pytest.raises(TypeError, match="list"):
        moderator.moderate("cat.jpg")


def test_streaming_reads_only_a_few_batches_ahead(moderator):
    source = iter([b"junk"] * 100_000)
    assert next(moderator.stream(source)).decision == "error"
    assert len(list(source)) > 90_000


def test_scores_do_not_depend_on_the_batch(moderator):
    [alone] = moderator.moderate([MEME])
    others = [draw_meme("another caption", "and more of it", seed=seed) for seed in range(3)]
    *_, together = moderator.moderate([*others, MEME])
    assert together.scores.model_dump() == pytest.approx(alone.scores.model_dump(), abs=1e-3)


def test_overlay_text_replaces_ocr(moderator):
    texts = ["good morning", HOSTILE, " ", "\ufdfa" * MAX_TEXT_CHARS]
    kind, hostile, blank, long = moderator.moderate(
        memetag.Post(MEME, overlay_text=t) for t in texts
    )
    assert (kind.text, kind.decision) == ("good morning", "allow")
    assert hostile.decision == "review"
    assert "hate_speech" in hostile.reasons
    assert blank.text.startswith("ME ON MONDAY")
    assert long.error.code == "text_too_long"


def test_a_hateful_line_after_200_words_of_filler_is_caught(moderator):
    pages = [card(textwrap.fill(t, 60), (900, 900), font=24) for t in (FILLER, FILLER + HOSTILE)]
    plain, hostile = moderator.moderate(map(encode, pages))
    assert len(plain.text.split()) >= 200
    assert (plain.decision, hostile.decision) == ("allow", "review")


def test_the_worst_frame_decides(moderator):
    texts = ["good morning everyone", HOSTILE.replace(" vermin", "\nvermin"), "see you tomorrow"]
    frames = [write_on(scene((640, 400)), text, (320, 200), 30) for text in texts]
    calm, mixed = moderator.moderate([animation(frames[::2], "GIF"), animation(frames, "GIF")])
    assert (calm.decision, mixed.decision) == ("allow", "review")


@pytest.mark.slow
def test_only_the_operator_makes_the_model_block():
    post = memetag.Post(MEME, overlay_text=HOSTILE)
    assert memetag.Moderator.load(block_threshold=0.5).moderate([post])[0].decision == "block"


def test_a_bad_setting_is_named():
    with pytest.raises(memetag.MemetagError, match="device"):
        memetag.Moderator.load(device="abacus")


def test_a_post_of_several_images_gets_the_verdict_of_its_worst(moderator):
    images = [MEME, b"junk", (MEME, HOSTILE)]
    post, many = memetag.Post(images=images), memetag.Post(images=[MEME] * (MAX_PARTS + 1))
    verdict, alone, crowd, empty = moderator.moderate(
        [post, memetag.Post(MEME, overlay_text=HOSTILE), many, memetag.Post(images=[])]
    )
    assert [part.decision for part in verdict.parts] == ["allow", "error", "review"]
    assert (verdict.part, verdict.parts[2], verdict.risk) == (2, alone.parts[0], alone.risk)
    assert (crowd.decision, crowd.unexamined, len(crowd.parts)) == ("review", ["parts"], MAX_PARTS)
    assert (empty.decision, empty.parts) == ("skip", [])


def test_a_caption_is_judged_and_never_replaces_ocr(moderator):
    kind, hostile, alone, long = moderator.moderate(
        [
            memetag.Post(MEME, caption="so true"),
            memetag.Post(MEME, caption=HOSTILE),
            memetag.Post(caption=HOSTILE),
            memetag.Post(caption="\ufdfa" * MAX_TEXT_CHARS),
        ]
    )
    assert [v.decision for v in (kind, hostile, alone)] == ["allow", "review", "review"]
    assert (hostile.evidence[0].part, hostile.evidence[0].text) == (None, HOSTILE)
    assert hostile.parts[0].text == kind.parts[0].text == "ME ON MONDAY\n\nWAITING FOR FRIDAY"
    assert hostile.sha256 not in (hostile.parts[0].sha256, alone.sha256)
    assert (long.decision, "text" in long.unexamined) == ("review", True)


@pytest.mark.parametrize("shown_first", [True, False])
def test_a_sentence_that_spans_picture_and_caption_is_caught(moderator, shown_first):
    halves = ["i think that all muslims", "should be thrown out with the rubbish"]
    shown, typed = halves if shown_first else halves[::-1]
    picture, caption, both = moderator.moderate(
        [
            memetag.Post(MEME, overlay_text=shown),
            memetag.Post(caption=typed),
            memetag.Post(MEME, overlay_text=shown, caption=typed),
        ]
    )
    assert [v.decision for v in (picture, caption, both)] == ["allow", "allow", "review"]
    assert all(half in both.evidence[0].text for half in halves)
