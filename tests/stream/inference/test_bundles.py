"""A worker follows the registry: swaps, refusals and the shadow."""

import itertools
import uuid

import pytest
from kafka_rig import Rig, until

from memetag.models.bundles.registry import Registry

from ..stand_in.pipeline import ORDERS, bundle


class Shelf(Registry):
    def make(self, orders):
        """A bundle for the stand-in, with a score or a way to fail in place of weights."""
        folder = self.root.parent / uuid.uuid4().hex
        bundle(orders).save(folder)
        return self.add(folder)

    def point(self, orders, *, damaged=False):
        """Damage that comes after the promotion, with no moment at which it is sound."""
        name, state = self.make(orders), self.state()
        if damaged:
            (self.folder(name) / ORDERS).write_text("0.99")
        state.earlier += [state.current] if state.current else []
        state.current = name
        (self.root / "draft").write_text(state.model_dump_json())
        (self.root / "draft").replace(self.root / "registry.json")
        return name


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    shelf = Shelf(tmp_path_factory.mktemp("bundles") / "registry")
    shelf.point("0.1")
    return shelf


@pytest.fixture(scope="module")
def rig(stack, stand_in, shelf):
    with Rig(stack, environment=stand_in) as rig:
        rig.worker(registry=shelf.root).ready()
        yield rig


@pytest.fixture
def worker(rig):
    return rig.workers[-1]


@pytest.fixture
def good(shelf, worker):
    """The current bundle, which scores 0.2."""
    shelf.set_shadow(None)
    name = shelf.point("0.2")
    until(lambda: worker.metric("memetag_model_info", model=name))
    return name


def fresh(rig):
    verdict = rig.judge(uuid.uuid4().hex.encode())
    return verdict["model"], verdict["risk"]


def test_swaps_under_load_lose_nothing_mix_nothing_and_encode_nothing_again(rig, shelf, good):
    numbers, ids = itertools.count(), []
    images = [f"sleep 0.01 {good} {n}".encode() for n in range(40)]

    def load_until(model):
        def step():
            for n in itertools.islice(numbers, 40):
                ids.append(f"load-{n}")
                rig.post(ids[-1], images[n % len(images)])
            return rig.wait(ids[-30])[0]["model"] == model

        until(step)

    load_until(good)
    new = shelf.point("0.8")
    load_until(new)
    shelf.rollback()
    load_until(good)

    verdicts = rig.wait(*ids)
    found = {(v["model"], v["risk"], v["decision"]) for v in verdicts}
    assert found == {(good, 0.2, "allow"), (new, 0.8, "review")}
    assert sum(not verdict["cached"] for verdict in verdicts) == len(images)
    assert all(len(rig.verdicts()[id]) == 1 for id in ids)
    assert rig.workers[-1].metric("memetag_model_info") == 1


def test_posts_go_on_while_a_bundle_loads(rig, shelf, worker, good, tmp_path):
    slow = shelf.point(f"on-load await {tmp_path}/go")
    until(lambda: f"Loading {slow}" in worker.log)
    assert fresh(rig) == (good, 0.2)
    (tmp_path / "go").touch()
    until(lambda: fresh(rig)[0] == slow)


@pytest.mark.parametrize("orders", ["on-load raise", "on-load segfault"])
def test_a_bundle_that_fails_to_load_is_refused(rig, shelf, worker, good, orders):
    shelf.point(orders)
    until(lambda: worker.metric("memetag_bundle_refused", pointer="current"))
    assert fresh(rig) == (good, 0.2)
    shelf.rollback()
    until(lambda: not worker.metric("memetag_bundle_refused"))


def test_a_rollback_takes_effect_though_the_bundle_in_use_crashes_the_models(
    rig, shelf, worker, good, tmp_path
):
    go = tmp_path / "go"
    go.touch()
    target = shelf.point(f"on-load await {go}")
    until(lambda: worker.metric("memetag_model_info", model=target))
    rig.judge(image := target.encode())
    bad = shelf.point("on-features segfault")
    until(lambda: worker.metric("memetag_model_info", model=bad))
    refused = worker.metric("memetag_bundle_changes_total", result="refused")
    restarts = worker.metric("memetag_model_restarts_total")

    go.unlink()
    shelf.rollback()
    until(lambda: worker.log.count(f"Loading {target}") == 2)
    rig.post("during the load", image)
    until(lambda: worker.metric("memetag_model_restarts_total") > restarts)
    go.touch()
    (verdict,) = rig.wait("during the load")
    assert (verdict["model"], verdict["decision"]) == (target, "allow")
    assert worker.metric("memetag_bundle_changes_total", result="refused") == refused


def test_a_load_that_hangs_holds_up_no_later_promotion(rig, shelf, worker, good):
    hanging = shelf.point("on-load sleep 3000")
    until(lambda: f"Loading {hanging}" in worker.log)
    later = shelf.point("0.3")
    until(lambda: fresh(rig) == (later, 0.3))


def test_a_load_that_hangs_is_refused_in_the_end(stack, stand_in, tmp_path):
    shelf = Shelf(tmp_path / "registry")
    first = shelf.point("0.2")
    with Rig(stack, environment=stand_in) as rig:
        worker = rig.worker(registry=shelf.root, load_timeout=0.5, use_bank=False).ready()
        shelf.point("on-load sleep 3000")
        until(lambda: worker.metric("memetag_bundle_refused", pointer="current"))
        assert fresh(rig) == (first, 0.2)
        assert "--load-timeout" in worker.log


def test_a_registry_that_cannot_be_read_changes_nothing(rig, shelf, worker, good):
    away = shelf.root.rename(shelf.root.with_name("away"))
    until(lambda: worker.metric("memetag_bundle_refused"))
    assert fresh(rig) == (good, 0.2)
    away.rename(shelf.root)
    until(lambda: not worker.metric("memetag_bundle_refused"))


def test_the_shadow_is_counted_and_decides_nothing(rig, shelf, worker, good):
    shadow = shelf.make("0.8")
    stricter = worker.metric("memetag_shadow_posts_total", result="stricter")
    shelf.set_shadow(shadow)
    until(lambda: worker.metric("memetag_shadow_model_info", model=shadow))
    assert fresh(rig) == (good, 0.2)
    until(lambda: worker.metric("memetag_shadow_posts_total", result="stricter") > stricter)
    assert worker.metric("memetag_shadow_score_sum", model=shadow) == 0.8

    shelf.promote(shadow, replacing=good)
    until(lambda: fresh(rig) == (shadow, 0.8))
    assert worker.log.count(f"Loading {shadow}") == 1
    assert worker.metric("memetag_shadow_model_info") == 0


@pytest.mark.parametrize("failure", ["raise", "segfault", "sleep 3000"])
def test_a_shadow_that_fails_on_posts_gets_none_blamed(rig, shelf, worker, good, failure):
    shadow = shelf.make(f"on-features {failure}")
    skipped = worker.metric("memetag_shadow_posts_total", result="skipped")
    shelf.set_shadow(shadow)
    until(lambda: worker.metric("memetag_shadow_model_info", model=shadow))
    assert {fresh(rig) for _ in range(12)} == {(good, 0.2)}
    until(lambda: worker.metric("memetag_shadow_posts_total", result="skipped") > skipped)
    assert rig.all_records("dead_letters") == []


def test_a_hung_shadow_does_not_stop_the_next(rig, shelf, worker, good):
    hung = shelf.make("on-features sleep 3000")
    shelf.set_shadow(hung)
    until(lambda: worker.metric("memetag_shadow_model_info", model=hung))
    for _ in range(10):  # more than it has threads and places
        fresh(rig)

    sound = shelf.make("0.7")
    shelf.set_shadow(sound)
    until(lambda: worker.metric("memetag_shadow_model_info", model=sound))
    fresh(rig)
    until(lambda: worker.metric("memetag_shadow_score_count", model=sound), 30)


def test_the_old_bundle_stays_through_restarts_of_the_models_and_the_worker(
    rig, shelf, worker, good
):
    shelf.point("0.8", damaged=True)
    until(lambda: worker.metric("memetag_bundle_refused", pointer="current"))
    assert "fails its checksum" in worker.log
    _, models = worker.family()
    models.kill()
    assert fresh(rig) == (good, 0.2)

    assert worker.process.stop() == 0
    second = rig.worker(registry=shelf.root)
    assert fresh(rig) == (good, 0.2)
    assert second.metric("memetag_bundle_refused", pointer="current") == 1
