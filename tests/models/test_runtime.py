from dataclasses import replace


def test_a_conversion_is_built_once_and_again_if_a_file_is_lost(runtime, tmp_path):
    runtime, builds = replace(runtime, cache_dir=tmp_path), []

    def build(folder):
        builds.append((folder / "weights").write_text("1"))

    runtime.converted("x", build)
    (runtime.converted("x", build) / "weights").unlink()
    assert len(builds) == 1
    assert (runtime.converted("x", build) / "weights").exists()
