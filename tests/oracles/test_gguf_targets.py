"""A target that llama.cpp's converter wrote computes what the model it was converted from does."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.formats import CONFIGS, TOKENS, logits_of, wide_target
from tests.support.targets import save_target

pytestmark = pytest.mark.oracle
WRAPPER = Path(__file__).with_name("convert_without_tokenizer.py")
HYBRIDS = ("hybrid", "qwen3.5", "qwen3-next")
CASES = {family: (family, []) for family in CONFIGS} | {
    "hybrid-fused": ("hybrid", ["--fuse-gate-up-exps", "--fuse-qkv"]),
    "qwen2-fused": ("qwen2", ["--fuse-qkv"]),
}


@pytest.fixture(scope="module")
def converted(oracles, oracle_environment, tmp_path_factory):
    home, runs = tmp_path_factory.mktemp("gguf"), []
    for case, (family, options) in CASES.items():
        folder = save_target(wide_target(family), home / case)
        output = ["--outtype", "f32", "--outfile", str(home / f"{case}.gguf")]
        no_head = ["--no-mtp"] if family in HYBRIDS else []
        runs.append(json.dumps([str(folder), *output, *options, *no_head]))
    converter = oracles / "llama.cpp" / "convert_hf_to_gguf.py"
    subprocess.run([sys.executable, WRAPPER, converter, *runs], env=oracle_environment, check=True)
    return home


@pytest.mark.parametrize("case", CASES)
def test_a_converted_target_gives_the_same_logits(converted, case):
    expected = wide_target(CASES[case][0])(TOKENS).logits
    torch.testing.assert_close(
        logits_of(converted / f"{case}.gguf"), expected, atol=1e-4, rtol=1e-4
    )
