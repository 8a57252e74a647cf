"""validate refuses a launch line exactly where the config code of that vLLM release does."""

import json
import re
import shlex

import pytest

from dflash_forge import validate
from dflash_forge.engines.engine import engine_named
from dflash_forge.engines.versions import version_numbers
from tests.support.fixtures import DRAFTERS, TARGETS
from tests.support.validate import write_config

pytestmark = pytest.mark.oracle

NEWEST = engine_named("vllm").version
EXPERTS = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "num_experts": 8}
OVERLAPPED = "-dp 2 -ep --all2all-backend deepep_low_latency --enable-dbo"
MARKED = """--watermark-config '{"key": 1, "allow_target_only_watermarking": true}'"""
MASKED = "--return-sampling-mask --logprobs-mode processed_logprobs"
SAMPLED = {"draft_sample_method": "probabilistic"}
# The first release with the flags; the drafter; flags; its settings; and the words of a refusal.
LINES = [
    ("0.28.0", "flat", "", {}, "^$"),
    ("0.28.0", "flat", "-tp 2 -ep", {}, "Number of experts"),
    ("0.28.0", "flat", "--kv-sharing-fast-prefill", {}, "[Ff]ast prefill"),
    ("0.28.0", "flat", "--enable-lora --max-num-batched-tokens 2047", {}, "increasing max_num"),
    ("0.28.0", "flat", "--enable-lora --max-num-batched-tokens 2048", {}, "^$"),
    ("0.28.0", "dflash2", "--logits-processors own:Processor", {}, "processors|dflash2 drafts"),
    ("0.28.0", "dflash2", MASKED, {}, "replay"),
    ("0.28.0", "dflash2", "--enable-prompt-embeds", {}, "prompt embeds"),
    ("0.28.0", "flat", "--enable-prompt-embeds", {}, "^$"),
    ("0.28.0", "dflash2", OVERLAPPED, {}, "dual batch|dflash2|candidate-head|experts"),
    ("0.34.0", "flat", "", {"method": None}, "^$"),
    ("0.30.0", "dspark", "", {"method": "dspark", "num_speculative_tokens": None}, "num_spec"),
    ("0.30.0", "flat", MARKED, SAMPLED, "atermark"),
    ("0.30.0", "dflash2", MARKED, SAMPLED, "atermark"),
]  # fmt: skip


def write_line(folder, drafter, flags, settings, changes=None, target_changes=EXPERTS):
    config, target = (
        json.loads(path.read_text()) for path in (DRAFTERS[drafter], TARGETS["dense"])
    )
    head = config["dflash_config"] if drafter == "dspark" else {}  # vLLM reads it at the top level
    write_config(folder / "drafter" / "config.json", config | head | (changes or {}))
    write_config(folder / "target" / "config.json", target | target_changes)
    own = {"method": "dflash", "model": str(folder / "drafter"), "num_speculative_tokens": 7}
    stated = {key: value for key, value in (own | settings).items() if value is not None}
    speculation = shlex.quote(json.dumps(stated))
    return f"vllm serve {folder / 'target'} --max-num-seqs 256 {flags} -sc {speculation}"


@pytest.mark.parametrize("version", ["0.28.0", "0.30.0", "0.33.0", NEWEST])
def test_flags_beside_a_drafter(in_release, subtests, tmp_path, version):
    refusals = {
        write_line(tmp_path / str(at), drafter, flags, settings): refusal
        for at, (first, drafter, flags, settings, refusal) in enumerate(LINES)
        if version_numbers(first) <= version_numbers(version)
    }
    results = in_release("vllm", version, [shlex.split(line) for line in refusals])
    for (line, refusal), result in zip(refusals.items(), results, strict=True):
        with subtests.test(line.partition("256")[2]):
            error = result.get("error", "")
            assert validate(None, command=line, engine=f"vllm@{version}").ok == (not error), error
            assert not error or re.search(refusal, error)


@pytest.mark.parametrize("version", ["0.33.0", NEWEST])
def test_dflash2_beside_a_float16_target(in_release, tmp_path, version):
    lines = [
        write_line(
            tmp_path / dtype, "dflash2", "", {}, {"dtype": dtype}, {"torch_dtype": "float16"}
        )
        for dtype in ("bfloat16", "float16", "float32")
    ]
    results = in_release("vllm", version, [shlex.split(line) for line in lines])
    passed = [validate(None, command=line, engine=f"vllm@{version}").ok for line in lines]
    assert passed == [result["dtypes"][1] != "torch.float16" for result in results]


@pytest.mark.parametrize(
    "changes", [{}, {"rope_parameters": {"rope_theta": 5e5, "rope_type": "default"}}]
)
def test_the_theta_of_a_laguna_drafter(tmp_path, changes):
    """Its attention takes the entry for the layer's type, where there is one."""
    from vllm.transformers_utils.config import get_config

    config = json.loads(DRAFTERS["laguna"].read_text()) | {"rope_theta": 5e5} | changes
    path = write_config(tmp_path / "config.json", config)
    rope = get_config(str(tmp_path), trust_remote_code=False).rope_parameters
    (view,) = validate(path, engine="vllm").engines
    assert view.effective["rope_theta"].value == rope.get("sliding_attention", rope)["rope_theta"]
