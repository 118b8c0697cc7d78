"""Who is blamed when the models hang or crash."""

import uuid

import pytest
from kafka_rig import ended, json_post, until


@pytest.mark.parametrize(
    ("poison", "code"),
    [
        (b"segfault", "model_crash"),
        (b"raise secret", "model_crash"),
        (b"sleep 3000", "model_timeout"),
    ],
)
def test_a_post_that_breaks_the_models_is_dead_lettered_alone(rig, poison, code):
    good = [f"good-{n}" for n in range(20)]
    for id in [*good[:3], "poison", *good[3:]]:
        rig.post(id, poison if id == "poison" else id.encode(), partition=0)
    worker = rig.worker(batch_timeout=3 if code == "model_timeout" else 60, batch_wait_ms=200)

    blamed, *others = rig.wait("poison", *good)
    assert blamed["error"]["code"] == code
    assert {verdict["decision"] for verdict in others} == {"allow"}
    assert [letter.key() for letter in rig.all_records("dead_letters")] == [b"poison"]
    assert "secret" not in worker.log + blamed["error"]["message"]

    restarts = worker.metric("memetag_model_restarts_total")
    assert rig.judge(poison)["error"]["code"] == code
    assert worker.metric("memetag_model_restarts_total") == restarts


def test_heavy_posts_and_their_copies_take_no_slot_of_the_others(rig, tmp_path):
    heavy = [f"heavy-{n}" for n in range(60)]
    for n, id in enumerate(heavy):  # half are copies, and each half could take every slot
        rig.post(id, f"heavy 1 await {tmp_path / 'go'}|{min(n, 30)}".encode(), partition=0)
    rig.post("ordinary", b"ordinary", partition=0)
    worker = rig.worker()

    rig.wait("ordinary", seconds=50)
    assert rig.verdicts().keys() == {"ordinary"}
    (tmp_path / "go").touch()
    assert {verdict["decision"] for verdict in rig.wait(*heavy)} == {"allow"}
    assert worker.metric("memetag_model_restarts_total") == 0


def test_a_first_starts_download_leaks_nothing(rig):
    worker = rig.worker()
    rig.judge(b"download")
    family = worker.family()
    assert worker.process.stop() == 0
    until(lambda: ended(family))
    assert "leaked" not in worker.log


def test_heavy_posts_share_memory_and_their_wait_is_no_timeout(rig, tmp_path):
    heavy = [f"heavy-{n}" for n in range(8)]
    for id in heavy:
        rig.post(id, f"heavy 1000 alone {tmp_path / 'taken'}|{id}".encode())
    worker = rig.worker(batch_timeout=3)

    assert {verdict["decision"] for verdict in rig.wait(*heavy)} == {"allow"}
    assert worker.metric("memetag_model_restarts_total") == 0
    assert rig.judge(b"heavy 1 starve 4")["decision"] == "allow"  # nor is the wait for a core
    assert rig.judge(b"heavy 1 raise")["error"]["code"] == "model_crash"


def test_a_fault_of_the_workers_own_ends_it_and_blames_no_post(rig, tmp_path):
    rig.environment["STAND_IN_FAULT"] = str(tmp_path / "fault")
    worker = rig.worker().ready()
    (tmp_path / "fault").touch()
    rig.post("good", b"good")
    until(lambda: worker.process.status is not None)
    assert worker.process.status == 2
    assert "fallen off the bus" in worker.log
    assert "no post is to blame" in worker.log.splitlines()[-1]
    assert rig.all_records("dead_letters") == rig.all_records("verdicts") == []

    (tmp_path / "fault").unlink()
    rig.worker()
    assert rig.wait("good")[0]["decision"] == "allow"


def test_two_processes_share_the_posts_and_one_that_is_killed_loses_none(rig, tmp_path):
    worker = rig.worker(processes=2).ready()
    _, *models = worker.family()

    def signatures(words):
        (folder := tmp_path / uuid.uuid4().hex).mkdir()
        ids = [f"{folder.name}-{n}" for n in range(8)]
        for id in ids:
            rig.post(id, json_post(image_base64="aW1hZ2U=", overlay_text=f"{words} {folder} {id}"))
        assert {verdict["decision"] for verdict in rig.wait(*ids)} == {"allow"}
        return {int(file.name) for file in folder.iterdir()}

    assert signatures("sign") == {process.pid for process in models}
    assert len(signatures("heavy 1 sign")) == 1  # so one bound on memory covers them

    rig.post("in-hand", f"heavy 1 await {tmp_path / 'go'}".encode())
    models[1].kill()
    until(lambda: ended(models))
    (tmp_path / "go").touch()
    assert rig.wait("in-hand")[0]["decision"] == "allow"
    assert len(signatures("sign")) == 2
    assert worker.metric("memetag_model_restarts_total") == 1
