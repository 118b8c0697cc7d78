import json
import shutil

import pytest

from memetag.models.bundles.bundle import DEFAULT, GATE, MANIFEST, Bundle
from memetag.models.errors import BundleError


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DEFAULT, tmp_path / "bundle")


def test_the_default_is_under_its_size_limit():
    assert sum(file.stat().st_size for file in DEFAULT.iterdir()) < 60e6


def test_saving_and_opening_keeps_the_identity(folder):
    default = Bundle.open()
    bundle = Bundle.of(default.manifest, dict(reversed(default.files.items())))
    bundle.save(folder, "card")
    assert Bundle.open(folder).name == bundle.name
    assert [entry.name for entry in folder.parent.iterdir()] == ["bundle"]


def test_changed_weights_are_refused(folder):
    (folder / GATE).write_bytes((folder / GATE).read_bytes()[:-1] + b"\x07")
    with pytest.raises(BundleError, match=r"gate\.safetensors fails its checksum"):
        Bundle.open(folder)


def test_a_later_format_is_refused(folder):
    manifest = json.loads((folder / MANIFEST).read_text()) | {"format_version": 2}
    (folder / MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(BundleError, match=r"format_version.*upgrade"):
        Bundle.open(folder)


def test_a_wrong_path_is_named(tmp_path):
    with pytest.raises(BundleError, match="nowhere is not a bundle"):
        Bundle.open(tmp_path / "nowhere")


def test_saving_never_replaces_other_files(tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    with pytest.raises(BundleError, match="holds other files"):
        Bundle.open().save(tmp_path, "card")
    assert (tmp_path / "thesis.txt").exists()
