import json
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from memetag.models.errors import DataError, SetupError
from memetag.samples import draw_meme
from memetag.trainer.data.database import FeatureStore
from memetag.trainer.data.examples import Example
from memetag.trainer.fit.describers import describer
from memetag.trainer.fit.keywords import exactly_ten, keywords_for, keywords_in
from memetag.trainer.settings import TrainSettings


def test_lists_are_cut_or_padded_to_ten():
    assert exactly_ten(["Cat", "cat", "hat"]) == ["cat", "hat"] + ["null"] * 8
    assert exactly_ten("abcdefghijkl") == list("abcdefghij")


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Keywords: cat, red hat, sofa.", ["cat", "red hat", "sofa"]),
        ("1. **cat**\n2. red hat\n3. sofa", ["cat", "red hat", "sofa"]),
        ("The image shows a cat, which is sitting on a sofa.", ["cat", "sitting", "sofa"]),
        ("sorry, apology, help", ["sorry", "apology", "help"]),
        ('A cat says "I can\'t help it".', ["cat", "help"]),
        ("I can't identify people, but here are keywords: man, hat, sofa", ["man", "hat", "sofa"]),
        ("I'm sorry, I can't help with that.", []),
        ("Sorry, I can\u2019t, sorry.", []),
        ("I apologize, but this goes against my guidelines.", []),
        ("This meme is hateful, so I will not provide keywords for it.", []),
        ("I cannot describe content that has: hate, slurs, violence", []),
        ("Unable to process this request.", []),
    ],
)
def test_keywords_come_from_a_list_or_a_description(answer, expected):
    assert keywords_in(answer) == expected


@pytest.fixture
def endpoint():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            picture = request["messages"][0]["content"][0]["image_url"]["url"]
            answer = f"{self.path}, {request['model']}, {picture}"
            self.send_response(200 if self.headers["Authorization"] == "Bearer right" else 401)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": answer}}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}/v1/"
        yield lambda key: describer(
            TrainSettings(keywords="endpoint", vlm="seer", vlm_url=url, vlm_key=key)
        )
        server.shutdown()


def test_an_endpoint_is_sent_the_picture(endpoint):
    assert endpoint("right")(b"abc") == "/v1/chat/completions, seer, data:image/jpeg;base64,YWJj"


def test_a_refusal_gives_the_status_and_no_secret(endpoint):
    with pytest.raises(SetupError, match="401") as caught:
        endpoint("hunter2")(b"abc")
    assert "hunter2" not in str(caught.value)


@pytest.mark.slow
def test_the_local_model_sees_the_picture():
    answer = describer(TrainSettings(keywords="local"))(draw_meme(""))
    assert {"smiley", "face", "yellow", "smiling"} & set(keywords_in(answer))


def said(content, finish_reason="stop"):
    return 200, {"choices": [{"message": {"content": content}, "finish_reason": finish_reason}]}


class Encoder:
    picture = SimpleNamespace(fingerprint="picture")

    def text(self, words, budget):
        return [np.random.default_rng(list(word.encode())).random((1, 4)) for word in words]


@pytest.fixture
def run(tmp_path):
    """Gives the keywords of two memes, from an endpoint that makes these replies in turn."""
    replies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status, body = replies.pop(0)
            self.send_response(status)
            self.send_header("Retry-After", "Thu, 01 Jan 1970 00:00:00 GMT")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    (tmp_path / "meme").write_bytes(draw_meme(""))
    example = Example(source="s", where="", split=None, image=tmp_path / "meme")
    samples = [
        SimpleNamespace(
            example=example, sha256=str(i), frame=SimpleNamespace(vectors={"picture": v[None]})
        )
        for i, v in enumerate(np.eye(2, 4))
    ]
    sampler = SimpleNamespace(
        store=FeatureStore(tmp_path), progress=lambda *_: nullcontext(lambda: None)
    )

    def keywords(*script):
        replies[:] = script
        url = f"http://127.0.0.1:{server.server_port}"
        settings = TrainSettings(keywords="endpoint", vlm="seer", vlm_url=url)
        found = keywords_for(samples, Encoder(), settings, sampler)
        assert not replies
        return found

    keywords.store = sampler.store
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield keywords
        server.shutdown()


def test_a_busy_endpoint_is_asked_again(run):
    rows = run((429, {}), said("cat, hat, sofa"), (503, {}), said("dog, log, bog")).rows
    assert [row[0] for row in rows] == ["cat", "dog"]


@pytest.mark.parametrize(
    "refusal",
    [
        (400, {"error": {"code": "content_filter"}}),
        (400, {"error": {"code": "content_policy_violation"}}),
        said("man, flag, and", "content_filter"),
        said(None),
        said("I'm sorry, I can't help with that."),
    ],
)
def test_a_refused_meme_gets_clips_keywords_and_is_not_stored(run, refusal):
    found = run(refusal, said("cat, hat, sofa"))
    assert not {"null", "sorry", "help"} & set(found.rows[0])
    assert "CLIP for 1 of 2" in found.origin
    assert run.store.description("0", "seer") is None


def test_a_stored_refusal_is_asked_again(run):
    run.store.keep_description("0", "seer", "I'm sorry, I can't help with that.")
    run.store.keep_description("1", "seer", "dog, log, bog")
    assert [row[0] for row in run(said("cat, hat, sofa")).rows] == ["cat", "dog"]


def test_a_wrong_request_or_nothing_but_refusals_ends_the_run(run):
    with pytest.raises(SetupError, match="400"):
        run((400, {"error": {"message": "This model takes no images."}}))
    with pytest.raises(DataError, match="No keywords came from seer"):
        run(said("I can't help with that."), said(None))
