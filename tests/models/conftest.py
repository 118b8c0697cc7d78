import pytest

from memetag.models.encoders.clip import Encoder
from memetag.models.ocr.networks import OcrNetworks
from memetag.models.ocr.reader import Ocr
from memetag.models.runtime.device import Runtime
from memetag.models.settings import RuntimeSettings


@pytest.fixture(scope="session")
def runtime():
    return Runtime.choose(RuntimeSettings(device="cpu"))


@pytest.fixture(scope="session")
def ocr(runtime):
    return Ocr(OcrNetworks.load(runtime))


@pytest.fixture(scope="session")
def encoder(runtime):
    return Encoder.load("ViT-B-32-quickgelu/openai", runtime)
