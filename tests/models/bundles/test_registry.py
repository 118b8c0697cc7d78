import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from memetag.models.bundles.bundle import MANIFEST, Bundle
from memetag.models.bundles.manifest import DetectorSpec, Score
from memetag.models.bundles.registry import Registry, chosen_bundle
from memetag.models.errors import BundleError, SetupError
from memetag.models.settings import ModelSettings


@pytest.fixture
def registry(tmp_path):
    return Registry(tmp_path / "registry")


@pytest.fixture
def made(tmp_path):
    scores = {"spam": Score(threshold=0.5)}
    spec = DetectorSpec(name="spam", kind="any", needs="words", scores=scores, files=["weights"])

    def make(name):
        folder = tmp_path / Path(name).name
        Bundle.of(name, [spec], {"weights": name.encode()}).save(folder, "card")
        return folder

    return make


def promoted(registry, folder):
    name = registry.add(folder)
    registry.promote(name, replacing=registry.state().current)
    return name


def test_rollbacks_undo_promotions_back_to_the_default(registry, made):
    first = promoted(registry, made("first"))
    second = registry.add(made("second"))
    registry.set_shadow(second)
    assert chosen_bundle(ModelSettings(registry=registry.root)).name == first
    assert chosen_bundle(ModelSettings(registry=registry.root, model=second)).name == second
    registry.promote(second, replacing=first)
    assert (registry.current().name, registry.state().shadow) == (second, None)
    assert [registry.rollback(), registry.rollback()] == [first, Bundle.open().name]
    with pytest.raises(SetupError, match="no promotion to roll back"):
        registry.rollback()
    changes = [event.action for event in registry.state().history if event.action != "add"]
    assert changes == ["promote", "shadow", "promote", "rollback", "rollback"]


@pytest.mark.parametrize("file", ["weights", MANIFEST])
def test_a_changed_bundle_is_refused_until_it_is_added_again(registry, made, file):
    old = promoted(registry, made("old"))
    new = promoted(registry, made("new"))
    damaged = registry.folder(old) / file
    damaged.write_bytes(damaged.read_bytes() + b" ")
    for change in (registry.rollback, lambda: registry.promote(old, replacing=new)):
        with pytest.raises(BundleError):
            change()
    assert registry.state().current == new
    registry.add(made("old"))
    assert registry.rollback() == old


def test_of_promotions_at_once_one_wins_and_no_addition_is_lost(registry, made):
    folders = [made(f"bundle{i}") for i in range(6)]

    def attempt(folder):
        own = Registry(registry.root)
        name = own.add(folder)
        try:
            own.promote(name, replacing=None)
        except SetupError as error:
            return str(error)
        return name

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(attempt, folders))
    state = registry.state()
    assert results.count(state.current) == 1
    assert sum("became current meanwhile" in result for result in results) == 5
    assert len(state.bundles) == 7


def test_a_missing_folder_is_an_error_and_an_empty_one_is_the_default(registry):
    for use in (registry.current, registry.rollback):
        with pytest.raises(SetupError, match="check --registry"):
            use()
    registry.root.mkdir()
    assert registry.current().name == Bundle.open().name
    assert not list(registry.root.iterdir())


def test_the_first_format_opens_and_a_later_one_is_left_alone(registry, made):
    registry.root.mkdir()
    state = {
        "format_version": 1,
        "current": "a-0123ab",
        "shadow": None,
        "earlier": ["b-0123ab"],
        "bundles": {"a-0123ab": "00", "b-0123ab": "11"},
        "history": [{"at": "2027-01-02T12:00:00.000Z", "action": "add", "bundle": "a-0123ab"}],
    }
    file = registry.root / "registry.json"
    file.write_text(json.dumps(state))
    assert registry.state().model_dump(mode="json") == state
    file.write_text(later := json.dumps(state | {"format_version": 2}))
    with pytest.raises(SetupError, match="later memetag"):
        registry.add(made("new"))
    assert file.read_text() == later


def test_a_name_cannot_leave_the_registry(registry, made):
    with pytest.raises(BundleError, match="cannot be a folder's"):
        registry.add(made("../../outside"))


def test_what_a_workers_parent_and_forget_import_needs_no_torch():
    modules = ["bank.bank", "bank.lists", "bank.feedback", "bundles.registry", "job", "verdict"]
    imports = ", ".join(f"memetag.models.{module}" for module in modules)
    imports += ", memetag.trainer.data.database"
    script = f"import sys, {imports}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-P", "-c", script], check=True)
