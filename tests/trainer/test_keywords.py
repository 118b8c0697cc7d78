import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from memetag.models.errors import SetupError
from memetag.samples import draw_meme
from memetag.trainer.describers import describer
from memetag.trainer.keywords import exactly_ten, keywords_in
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
        threading.Thread(target=server.serve_forever).start()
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


def test_the_local_model_sees_the_picture():
    answer = describer(TrainSettings(keywords="local"))(draw_meme(""))
    assert {"smiley", "face", "yellow", "smiling"} & set(keywords_in(answer))
