"""The check of a card at start, with the batched path on the CPU in the card's place."""

from dataclasses import replace

import pytest
import torch

from memetag.models import proof
from memetag.models.bundles.bundle import Bundle
from memetag.models.errors import SetupError
from memetag.models.runtime import device
from memetag.models.runtime.gpu.batched import BatchedNetwork
from memetag.models.settings import RuntimeSettings


def settings(runtime, name):
    return RuntimeSettings(device=name, cache_dir=runtime.cache_dir)


@pytest.fixture
def card(monkeypatch, runtime):
    card = replace(runtime, batched=True)
    monkeypatch.setattr(proof, "_faults", {})
    monkeypatch.setattr(device.Runtime, "choose", lambda s: runtime if s.device == "cpu" else card)
    return card


def damage(monkeypatch, change):
    sound = BatchedNetwork._outputs
    monkeypatch.setattr(BatchedNetwork, "_outputs", lambda *given: change(sound(*given)))


def no_kernels(_):
    raise RuntimeError("CUDA error: no kernel image is available\nFor debugging consider...")


@pytest.mark.parametrize(
    ("change", "reason"),
    [(no_kernels, "no kernel image is available."), (torch.zeros_like, "read '' where the CPU")],
)
def test_a_faulty_card_means_the_cpu_or_an_error(
    card, runtime, monkeypatch, caplog, change, reason
):
    damage(monkeypatch, change)
    assert [proof.proven_runtime(settings(card, "auto")) for _ in range(2)] == [runtime] * 2
    [line] = [r.message for r in caplog.records if r.levelname == "WARNING"]
    assert line.startswith("Running on the CPU")
    assert reason in line
    assert "\n" not in line
    with pytest.raises(SetupError, match=r"failed its check.*--device cpu"):
        proof.proven_runtime(settings(card, "cuda"))


def test_a_sound_card_passes_and_one_with_wrong_vectors_would_not(card, monkeypatch):
    compared, difference = [], proof._difference
    monkeypatch.setattr(proof, "_difference", lambda *a: compared.extend(a) or difference(*a))
    assert proof.proven_runtime(settings(card, "cuda"), Bundle.open()) == card
    found, expected = compared
    assert [" ".join(words.lower().split()) for words in found.words] == [
        " ".join(words.split()) for words, *_ in proof._SAMPLES
    ]
    for name, vectors in list(found.vectors.items())[:2]:  # of the pictures, and of the words
        for wrong in (vectors * float("nan"), vectors[::-1], vectors[:, ::-1]):
            assert difference(replace(found, vectors=found.vectors | {name: wrong}), expected)


def test_a_driver_with_no_card_that_torch_can_use_is_logged(runtime, monkeypatch, caplog):
    monkeypatch.setattr(device, "_has_a_driver", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert proof.proven_runtime(settings(runtime, "auto")) == runtime
    assert "torch sees no card" in caplog.text
    with pytest.raises(SetupError, match="no CUDA card"):
        proof.proven_runtime(settings(runtime, "cuda"))
