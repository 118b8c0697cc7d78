"""One question about a harmless sample, to check an endpoint before posts depend on it."""

import io
import time

from PIL import Image

from memetag.models.errors import SetupError
from memetag.models.opinion.adviser import ADVICE, Adviser
from memetag.models.opinion.doubts import Question
from memetag.models.opinion.local import InMemory, shrink
from memetag.models.opinion.prompt import Answer
from memetag.models.settings import OpinionSettings


async def try_endpoint(settings: OpinionSettings) -> tuple[Answer, float]:
    """The answer, and the seconds that it took. Raises SetupError."""
    adviser, picture = Adviser(settings, InMemory(), shrink), io.BytesIO()
    Image.new("RGB", (256, 256), "skyblue").save(picture, "PNG")
    words = "What a lovely day"
    question = Question(
        at=0, has_picture=True, words=words, caption="", key="", meme="", wanted=True
    )
    started = time.monotonic()
    opinion = await (await adviser.begin([question], [picture.getvalue()]))[0]
    if not opinion.answer:
        raise SetupError(f"The endpoint failed ({adviser.last_failure}): {ADVICE}.")
    return opinion.answer, time.monotonic() - started
