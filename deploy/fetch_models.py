"""Fetches and converts what the default bundle needs, and the encoders named in the arguments."""

import sys

from memetag.models.encoders.clip import Clip
from memetag.models.pipeline import Pipeline
from memetag.models.settings import ModelSettings

runtime = Pipeline.load(ModelSettings(device="cpu")).runtime
for name in sys.argv[1:]:
    Clip.load(name, runtime)
