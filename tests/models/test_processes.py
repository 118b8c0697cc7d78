"""A pipeline in each of several processes."""

import gc
import os
import subprocess
import sys

import psutil
import pytest
from kafka_rig import ended, until
from pictures import animation
from PIL import Image

from memetag import MemetagError, Moderator
from memetag.models.runtime import processes
from memetag.models.runtime.device import Runtime
from memetag.models.settings import ModelSettings
from memetag.samples import draw_meme

MEMES = [draw_meme(f"meme number {n}", seed=n) for n in range(3)]
BACKLOG = [b"junk%d" % n for n in range(99)]


@pytest.mark.parametrize(
    ("device", "cores", "threads", "limit", "asked", "share"),
    [
        ("cpu", 8, 8, "max", None, (1, 8)),
        ("cpu", 32, 32, "max", None, (4, 8)),
        ("cpu", 32, 4, "max", None, (1, 4)),
        ("cpu", 32, 32, 6 * 2**30, None, (2, 16)),
        ("cpu", 32, 32, 2**30, None, (1, 32)),
        ("cpu", 2, 3, 2**30, 2, (2, 2)),
        ("cuda", 2, 8, "max", None, (2, 4)),
        ("cuda", 16, 64, "max", None, (6, 11)),  # all that the card holds
    ],
)
def test_the_default_follows_the_cores_and_the_containers_memory(
    monkeypatch, tmp_path, device, cores, threads, limit, asked, share
):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr(processes, "_CGROUPS", tmp_path)
    monkeypatch.setattr(processes, "_card_memory", lambda: 24 * 2**30)
    monkeypatch.setattr(processes, "cpu_count", lambda: cores)
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 4096, "SC_PHYS_PAGES": 2**25}.get)
    whole = Runtime(device=device, threads=threads, cache_dir=tmp_path, batched=device == "cuda")
    runtime = processes.share_of(whole, asked)
    assert (runtime.processes, runtime.threads) == share


def children():
    return [p for p in psutil.Process().children() if "processes.server" in " ".join(p.cmdline())]


def with_a_child(pipeline, monkeypatch, **settings):
    """The fixture's models, as one share of two."""
    monkeypatch.setattr(pipeline, "runtime", processes.share_of(pipeline.runtime, 2))
    return Moderator(pipeline, ModelSettings(device="cpu", **settings))


def test_a_child_changes_no_verdict_and_its_death_loses_no_post(pipeline, monkeypatch):
    def judged(verdicts):
        return [(v.id, v.decision, v.text, v.pdq, v.unexamined, v.risk) for v in verdicts]

    frames = [Image.new("RGB", (32, 32), (n % 2 * 255, 0, 0)) for n in range(40)]
    heavy = animation(frames, "GIF")
    posts = [heavy, *MEMES, b"junk"]
    alone = judged(Moderator(pipeline).moderate(posts))

    here, result = [], pipeline.result
    monkeypatch.setattr(pipeline, "result", lambda c: here.append(c.image) or result(c))
    moderator = with_a_child(pipeline, monkeypatch, processes=2)
    (child,) = children()
    assert judged(moderator.moderate(posts)) == alone
    assert heavy in here
    assert len(here) < len(posts)

    def then_a_crash():
        child.suspend()
        yield from posts
        child.kill()

    assert judged(moderator.moderate(then_a_crash())) == alone
    while not (replacement := children()):
        moderator.moderate(BACKLOG)
    del moderator
    gc.collect()
    until(lambda: ended(replacement))


def test_by_default_a_small_job_starts_no_child(pipeline, monkeypatch):
    moderator = with_a_child(pipeline, monkeypatch)
    assert moderator.moderate(MEMES[:2])[1].decision == "allow"
    assert not children()


def test_a_child_that_cannot_load_is_an_error_only_if_it_was_asked_for(
    pipeline, monkeypatch, caplog
):
    moderator = with_a_child(pipeline, monkeypatch, model="no such folder")
    until(lambda: moderator.moderate(BACKLOG) and caplog.text)
    assert "one process fewer" in caplog.text
    with pytest.raises(MemetagError, match="no such folder"):
        with_a_child(pipeline, monkeypatch, model="no such folder", processes=2)


def test_a_script_needs_no_main_guard(cache_dir, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import memetag, psutil\n"
        "moderator = memetag.Moderator.load(device='cpu', processes=2)\n"
        "print(moderator.moderate([memetag.Post(caption='hello')])[0].decision)\n"
        "print(sum('serve' in str(child.cmdline()) for child in psutil.Process().children()))\n"
    )
    # It returns when the child has ended too, which holds the pipes.
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert (done.stdout.split(), done.stderr) == (["allow", "1"], "")
