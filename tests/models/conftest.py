import pytest

from memetag.models.encoder import Encoder
from memetag.models.ocr import Ocr
from memetag.models.ocr_networks import OcrNetworks
from memetag.models.runtime import Runtime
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
