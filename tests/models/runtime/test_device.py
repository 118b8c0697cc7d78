import os

import pytest

from memetag.models.runtime.device import Runtime


def lose(file):
    file.unlink()


def flip_a_bit(file):
    """As a bad disk does: neither the size nor the time changes."""
    before, data = file.stat(), bytearray(file.read_bytes())
    data[len(data) // 2] ^= 0x80
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("name", ["weights", "contents.txt"])
@pytest.mark.parametrize("damage", [lose, flip_a_bit])
def test_a_conversion_is_built_once_and_again_if_it_is_damaged(tmp_path, damage, name):
    runtime, builds = Runtime(device="cpu", threads=1, cache_dir=tmp_path, batched=False), []
    weights = b"123" * 1_000_000

    def build(folder):
        builds.append((folder / "weights").write_bytes(weights))

    runtime.converted("x", build)
    damage(runtime.converted("x", build) / name)
    assert len(builds) == 1
    assert (runtime.converted("x", build) / "weights").read_bytes() == weights
    assert len(builds) == 2
