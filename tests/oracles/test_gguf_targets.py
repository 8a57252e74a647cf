"""A target that llama.cpp's converter wrote computes what the model it was converted from does."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.formats import CONFIGS, FORMATS, TOKENS, logits_of, wide_target
from tests.support.targets import save_target

pytestmark = pytest.mark.oracle
WRAPPER = Path(__file__).with_name("convert_without_tokenizer.py")
HYBRIDS = ("hybrid", "qwen3.5", "qwen3-next")
CASES = {family: (family, []) for family in CONFIGS} | {
    "hybrid-fused": ("hybrid", ["--fuse-gate-up-exps", "--fuse-qkv"]),
    "qwen2-fused": ("qwen2", ["--fuse-qkv"]),
}
KEPT_QUANTIZED = ("dense-modelopt-fp8", "dense-modelopt-nvfp4")


@pytest.fixture(scope="module")
def converted(oracles, oracle_environment, tmp_path_factory):
    home, runs = tmp_path_factory.mktemp("gguf"), []
    for case, (family, options) in CASES.items():
        folder = save_target(wide_target(family), home / case)
        output = ["--outtype", "f32", "--outfile", str(home / f"{case}.gguf")]
        no_head = ["--no-mtp"] if family in HYBRIDS else []
        runs.append(json.dumps([str(folder), *output, *options, *no_head]))
    for name in KEPT_QUANTIZED:
        output = ["--outtype", "f32", "--outfile", str(home / f"{name}.gguf")]
        runs.append(json.dumps([str(FORMATS / name), *output]))
    converter = oracles / "llama.cpp" / "convert_hf_to_gguf.py"
    subprocess.run([sys.executable, WRAPPER, converter, *runs], env=oracle_environment, check=True)
    return home


@pytest.mark.parametrize("case", CASES)
def test_a_converted_target_gives_the_same_logits(converted, case):
    expected = wide_target(CASES[case][0])(TOKENS).logits
    torch.testing.assert_close(
        logits_of(converted / f"{case}.gguf"), expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("name", KEPT_QUANTIZED)
def test_fp8_and_nvfp4_keep_their_scales_through_the_converter(converted, name):
    ours, source = logits_of(converted / f"{name}.gguf"), logits_of(FORMATS / name)
    torch.testing.assert_close(ours, source, atol=1e-4, rtol=1e-4)
