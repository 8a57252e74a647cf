"""tune's memory beside the cache that vLLM's own planner reserves for the same launch line."""

import json
import shlex
import subprocess
import sys

import pytest

from dflash_forge import tune
from dflash_forge.drafters.memory import LAID_OUT_AS
from dflash_forge.engines.engine import engine_named
from tests.oracles.install import HOME, release
from tests.support.checkpoints import drafter_shapes, write_sparse
from tests.support.validate import TRUE, F, S, write_config

pytestmark = pytest.mark.oracle

CONTEXTS = [1000, 10_000, 32_768]
SIZES = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 512, "dtype": "bfloat16"}
SIZES |= {"num_attention_heads": 32, "max_position_embeddings": 32_768}
NO_TOKENS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))


def target(name, model_type, kinds, kv_heads, head_dim, **rest):
    layers = {"num_hidden_layers": len(kinds), "layer_types": kinds}
    heads = {"num_key_value_heads": kv_heads, "head_dim": head_dim}
    return {"architectures": [name], "model_type": model_type} | SIZES | layers | heads | rest


# The caches of Qwen3.6-27B, gpt-oss-20b and Qwen3-8B, in narrow models.
HYBRID = target(
    "Qwen3_5ForCausalLM", "qwen3_5_text", (["linear_attention"] * 3 + [F]) * 16, 4, 256,
    linear_num_key_heads=16, linear_num_value_heads=48, linear_key_head_dim=128,
    linear_value_head_dim=128, linear_conv_kernel_dim=4, mamba_ssm_dtype="float32",
)  # fmt: skip
SLIDING = target(
    "GptOssForCausalLM", "gpt_oss", [S, F] * 12, 8, 64, sliding_window=128, num_local_experts=4
)
DENSE = target("Qwen3ForCausalLM", "qwen3", [F] * 36, 8, 128)
# The target, the drafter's layers, the GPUs and the drafts.
CASES = [
    (HYBRID, [S, S, S, S, F], 1, 15),
    (HYBRID, [F] * 5, 8, 7),
    (SLIDING, [F] * 5, 1, 7),
    (SLIDING, [S, S, S, S, F], 2, 15),
    (DENSE, [F] * 5, 2, 15),
    (DENSE, [S] * 5, 1, 3),
]


def write_pair(folder, config, kinds, drafts):
    write_config(folder / "target" / "config.json", config | NO_TOKENS)
    own = {"layer_types": kinds, "block_size": drafts + 1, "num_key_value_heads": 8}
    own["dflash_config"] = {"mask_token_id": 500, "target_layer_ids": [1, 5, 9, 13, 17]}
    own["num_target_layers"] = config["num_hidden_layers"]
    write_config(folder / "drafter" / "config.json", TRUE | SIZES | NO_TOKENS | own)
    shapes = drafter_shapes(
        hidden=256, layers=5, heads=32, kv_heads=8, head_dim=128, mlp=256, taps=5
    )
    write_sparse(folder / "drafter" / "model.safetensors", shapes)
    return folder / "drafter", folder / "target"


def reserved(lines, home):
    version = engine_named("vllm").version
    assert f"vLLM {version}" == LAID_OUT_AS
    folders = ":".join(map(str, [HOME.parents[1], *release("vllm", version)]))
    environment = {"HOME": str(home), "PYTHONPATH": folders, "HF_HUB_OFFLINE": "1"}
    flags = ["--skip-tokenizer-init", "--enforce-eager"]
    requests = json.dumps([{"arguments": line + flags, "contexts": CONTEXTS} for line in lines])
    command = [sys.executable, "-m", "tests.oracles.vllm_cache"]
    output = subprocess.check_output(command, input=requests, env=environment, text=True)
    return json.loads(output.splitlines()[-1])


def test_the_cache_grows_by_what_vllm_adds_for_the_drafter(tmp_path):
    ours, lines = [], []
    for number, (config, kinds, gpus, drafts) in enumerate(CASES):
        pair = write_pair(tmp_path / str(number), config, kinds, drafts)
        reports = [tune(*pair, memory_only=True, tensor_parallel=gpus, context=n) for n in CONTEXTS]
        ours.append([each.memory.total_bytes - each.memory.weights_bytes for each in reports])
        line = shlex.split(reports[0].command)
        settings = json.loads(line[-1]) | {"model": str(pair[0])}
        lines += [line[:-2], [*line[:-1], json.dumps(settings)]]
    found = reserved(lines, tmp_path)
    pairs = zip(found[::2], found[1::2], strict=True)
    assert ours == [[b - a for a, b in zip(*pair, strict=True)] for pair in pairs]
