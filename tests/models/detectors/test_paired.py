import pytest

from memetag.models.bundles.bundle import Bundle
from memetag.models.detectors import load_detector
from memetag.models.errors import BundleError


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gate", {"width": 7}),
        ("gate", {"kind": "cca"}),
        ("memetag", {"text_width": 7}),
        ("memetag", {"tags": ["one"]}),
        ("memetag", {"tasks": {"harmful": ["no", "yes", "perhaps"]}}),
    ],
)
def test_weights_that_do_not_fit_the_manifest_are_refused(kind, options):
    bundle = Bundle.open()
    [spec] = [each for each in bundle.manifest.detectors if each.kind == kind]
    wrong = spec.model_copy(update={"options": spec.options | options})
    with pytest.raises(BundleError, match="do not fit"):
        load_detector(wrong, bundle.files, runtime=None)
