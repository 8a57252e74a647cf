"""Other people's sound configs, recorded here or not, draw no advice to change them."""

import json
from collections import defaultdict

import pytest

from dflash_forge import ForgeError, diff, validate
from dflash_forge.drafters.reference import find_reference
from dflash_forge.targets.facts import bundled_target

# By the start of a folder's name. From the publisher's README or blog, or else the engine's own.
ENGINES = {
    "z-lab--": "vllm sglang",
    "z-lab--LLaMA": "z-lab",
    "z-lab--Muse": "z-lab llama.cpp",
    "z-lab--Qwen3.": "mlx",
    "z-lab--Qwen3.8": "llama.cpp",
    "z-lab--gemma": "mlx",
    "incoai--": "vllm sglang llama.cpp",
    "LiquidAI--": "sglang llama.cpp mlx-vlm",
    "RedHatAI--": "vllm",
    "deepseek-ai--": "vllm sglang llama.cpp",
    "meta-models--": "vllm sglang llama.cpp mlx-vlm",
    "poolside--": "vllm@0.30.0",  # later ones do lose its theta, and are rightly said to
    "RadixArk--": "sglang",  # its own engine; no card was seen
    "XiaomiMiMo--": "vllm",
}
# These ask for a flag or for a measurement, and leave the config alone.
NOT_ABOUT_THE_CONFIG = {"engine-context", "engine-not-verified", "embedding-scale-unrecorded"}


@pytest.fixture
def published(shared):
    """Each whole config of a published checkpoint, with the hub id of its target."""
    paths = sorted((shared / "published").glob("*/*/config.json"))
    sources = {path: json.loads(path.with_name("source.json").read_text()) for path in paths}
    drafters = {
        p: s["target"]
        for p, s in sources.items()
        if p.parents[1].name != "targets" and s["origin"] == "published"
    }
    assert len(drafters) >= 18
    return drafters


def test_each_passes_for_the_engines_that_its_publisher_names(published):
    advice = defaultdict(list)
    for path, target in published.items():
        name = path.parent.name
        engines = " ".join(names for start, names in ENGINES.items() if name.startswith(start))
        assert engines, name
        for engine in engines.split():
            report = validate(
                path, target=target if bundled_target(target) else None, engine=engine
            )
            for found in report.findings:
                is_advice = found.severity == "warning" and found.code not in NOT_ABOUT_THE_CONFIG
                if is_advice or found.severity == "error":
                    advice[name, engine].append(found.message)
    assert advice == {}


def test_with_no_engine_none_is_doubted_for_its_values(published):
    doubts = {"taps-shifted", "taps-other-depth", "differs-from-published", "mask-is-pad-or-eos"}
    for path, target in published.items():
        for known in {None, target if bundled_target(target) else None}:
            report = validate(path, target=known)
            assert report.ok and not doubts & {found.code for found in report.findings}, path


def test_diff_finds_a_record_for_the_same_target_or_says_that_there_is_none(published):
    unrecorded = []
    for path, target in published.items():
        try:
            report = diff(path)
        except ForgeError as failure:
            assert failure.finding.code == "reference-not-found"
            unrecorded.append(path)
        else:
            assert report.ok and find_reference(report.b).target == target, path
    assert {path.parents[1].name for path in unrecorded} == {"unrecorded"}
