import json

import pytest
from pydantic import create_model

from memetag.models.bundles import bundle as bundles
from memetag.models.bundles.bundle import DEFAULT, MANIFEST, Bundle
from memetag.models.bundles.manifest import DetectorSpec, Manifest, Score
from memetag.models.bundles.registry import Registry
from memetag.models.errors import BundleError

SPEC = DetectorSpec(
    name="spam", kind="any", needs="words", scores={"spam": Score(threshold=0.5)}, files=["b", "a"]
)
BUNDLE = Bundle.of("small", [SPEC], {"a": b"first", "b": b"second"})


@pytest.fixture
def folder(tmp_path):
    BUNDLE.save(tmp_path / "bundle")
    return tmp_path / "bundle"


def test_the_default_is_under_its_size_limit():
    assert sum(file.stat().st_size for file in DEFAULT.iterdir()) < 60e6


def test_saving_and_opening_keeps_the_name(folder):
    Bundle.of("small", [SPEC], dict(reversed(BUNDLE.files.items()))).save(folder, "card")
    assert Bundle.open(folder) == BUNDLE
    assert [entry.name for entry in folder.parent.iterdir()] == ["bundle"]


def test_other_weights_give_another_name():
    assert Bundle.of("small", [SPEC], {**BUNDLE.files, "a": b"other"}).name != BUNDLE.name


@pytest.mark.parametrize("format_version", [1, 2])
def test_the_name_stays_when_the_manifest_gains_a_field(
    format_version, folder, stored, tmp_path, monkeypatch
):
    if format_version == 1:
        old = Registry(stored / "registry")
        folder = old.folder(old.state().current)
    name = Registry(tmp_path / "before").add(folder)
    later = create_model("Manifest", __base__=Manifest, licence=(str, "unknown"))
    monkeypatch.setattr(bundles, "Manifest", later)
    monkeypatch.setattr("memetag.models.bundles.format1.Manifest", later)
    bundle = Registry(tmp_path / "before").open(name)
    assert (bundle.name, bundle.manifest.licence) == (name, "unknown")
    assert Registry(tmp_path / "after").add(folder) == name
    assert Registry(tmp_path / "after").open(name).name == name


def test_changed_weights_are_refused(folder):
    (folder / "b").write_bytes(b"secone")
    with pytest.raises(BundleError, match="b fails its checksum"):
        Bundle.open(folder)


def test_a_later_format_is_refused(folder):
    manifest = json.loads((folder / MANIFEST).read_text()) | {"format_version": 99}
    (folder / MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(BundleError, match=r"format_version.*upgrade"):
        Bundle.open(folder)


def test_a_wrong_path_is_named(tmp_path):
    with pytest.raises(BundleError, match="nowhere is not a bundle"):
        Bundle.open(tmp_path / "nowhere")


def test_saving_never_replaces_other_files(tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    with pytest.raises(BundleError, match="holds other files"):
        BUNDLE.save(tmp_path, "card")
    assert (tmp_path / "thesis.txt").exists()
