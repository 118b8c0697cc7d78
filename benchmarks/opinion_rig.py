"""An OpenAI-compatible endpoint that does as it is told. Shared by the benchmarks and tests."""

import base64
import json
from collections.abc import Callable
from typing import Any

from kafka_rig import Request, WebServer


class Asked(Request):
    """One request for a chat completion."""

    server: "Endpoint"

    def do_POST(self) -> None:
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append(self)
        self.do_GET()

    @property
    def post(self) -> dict[str, str]:
        return json.loads(self.body["messages"][-1]["content"][-1]["text"])

    @property
    def jpeg(self) -> bytes | None:
        picture = self.body["messages"][-1]["content"][0].get("image_url")
        return picture and base64.b64decode(picture["url"].partition(",")[2])

    def say(self, content: str | None, finish_reason: str = "stop") -> None:
        choice = {"message": {"content": content}, "finish_reason": finish_reason}
        self.reply(200, json.dumps({"choices": [choice]}).encode())

    def opine(self, chance: float, reason: str = "It is so.") -> None:
        category = "hate" if chance >= 0.5 else "none"
        self.say(json.dumps({"reason": reason, "category": category, "chance": chance}))


def by_words(asked: Asked) -> None:
    """It knows what the small model does not: that "coded" words are hateful."""
    asked.opine(0.95 if "coded" in "".join(asked.post.values()).lower() else 0.05)


class Endpoint(WebServer):
    def __init__(self, answer: Callable[[Any], None] = by_words) -> None:
        super().__init__(answer)
        self.RequestHandlerClass = Asked
        self.asked: list[Asked] = []
        self.settings = {
            "second_opinion_url": f"http://{self.host}/v1",
            "second_opinion_model": "seer",
        }

    def flags(self) -> list[str]:
        return [f"--{name.replace('_', '-')}={value}" for name, value in self.settings.items()]
