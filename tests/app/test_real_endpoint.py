"""The default bundle, and a real vision-language model behind a real server."""

from llama_server import MODEL, serving

from memetag import Moderator
from memetag.models.judge import Judge
from memetag.models.pipeline import Pipeline
from memetag.models.settings import ModelSettings
from memetag.samples import draw_meme
from memetag.trainer.fit.describers import describer
from memetag.trainer.fit.keywords import keywords_in
from memetag.trainer.settings import TrainSettings


def test_llama_cpp_gives_a_second_opinion_and_keywords(pipeline, cache_dir, tmp_path):
    with serving(cache_dir, tmp_path, "right") as url:
        given = {"url": url, "model": MODEL, "key": "right", "share": 1, "timeout": 120}
        settings = ModelSettings(**{f"second_opinion_{k}": v for k, v in given.items()})
        asking = Pipeline(pipeline.bundle, pipeline.runtime, Judge.of(pipeline.bundle, settings))
        (verdict,) = Moderator(asking, settings).moderate([draw_meme("ME ON MONDAY", "WAITING")])
        keywords = TrainSettings(keywords="endpoint", vlm=MODEL, vlm_url=url, vlm_key="right")
        described = describer(keywords)(draw_meme(""))
    assert verdict.second_opinion.status == "answered"
    assert verdict.explanation
    assert (verdict.decision == "review") == (verdict.scores["second_opinion"] >= 0.5)
    assert {"smiley", "face", "yellow", "smiling"} & set(keywords_in(described))
