"""Naming a release, and learning it from a server."""

import pytest

from dflash_forge import ForgeError
from dflash_forge.engines.release import Release


@pytest.mark.parametrize(
    ("text", "option"),
    [("vLLM==v0.28.0", "vllm@0.28.0"), ("llama_cpp", "llama.cpp"), (" MLX-VLM ", "mlx-vlm")],
)
def test_spellings(text, option):
    assert Release.parse(text).option == option
    assert Release.parse(text) == Release.parse(option)


@pytest.mark.parametrize("text", ["ollama", "vllm@latest", "sglang@1"])
def test_what_names_no_release_is_refused(text):
    with pytest.raises(ForgeError) as refusal:
        Release.parse(text)
    assert refusal.value.finding.code == "engine-unknown"


@pytest.mark.parametrize("version", [None, "0.0.0.dev1+gabc", "main"])
def test_a_server_that_names_no_release_is_judged_as_the_newest(version):
    release = Release.of_server("vllm", version)
    assert (release.is_named, release.version) == (False, release.engine.version)


@pytest.mark.parametrize(
    ("version", "has_them"),
    [("0.20.1+cu128", True), ("0.21.1rc1.dev5+gabc", True), ("0.26.0", False)],
)
def test_a_running_release_has_only_its_own_silent_faults(version, has_them):
    ids = {fault.id for fault in Release.of_server("vllm", version).silent_faults}
    assert ({"vllm/taps-early", "vllm/sliding-ignored"} <= ids) == has_them
    assert "vllm/token-budget" not in ids
