import pytest

from memetag.models.encoders.clip import Clip
from memetag.models.encoders.language import Languages
from memetag.models.extraction import Extraction
from memetag.models.ocr.reader import Ocr
from memetag.models.post import Content
from memetag.models.runtime.device import Runtime
from memetag.models.settings import RuntimeSettings


@pytest.fixture(scope="session")
def languages(tmp_path_factory):
    settings = RuntimeSettings(device="cpu", cache_dir=tmp_path_factory.mktemp("cache"))
    return Languages(Runtime.choose(settings))


@pytest.fixture(scope="session")
def runtime(cache_dir):
    return Runtime.choose(RuntimeSettings(device="cpu", cache_dir=cache_dir))


@pytest.fixture(scope="session")
def ocr(runtime):
    return Ocr.load(runtime)


@pytest.fixture(scope="session")
def clip(runtime):
    return Clip.load("ViT-B-32-quickgelu/openai", runtime)


@pytest.fixture(scope="session")
def read(runtime, ocr):
    """A file's words and hash, with no encoder."""

    def features(image, overlay_text=None):
        return Extraction(Content(image=image, overlay_text=overlay_text), runtime).read(ocr, ())

    return features
