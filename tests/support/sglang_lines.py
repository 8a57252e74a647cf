"""Launch lines for SGLang, with a small DFlash or DSpark drafter and their target."""

from tests.support.checkpoints import write_target
from tests.support.export import drafter_config
from tests.support.validate import write_config
from tests.support.vendors import VENDORS

DP = "--tp-size 4 --dp-size 2 --enable-dp-attention"
NEW_DP = "--tp-size 4 --attn-dp-size 2"
DP_HEAD = "--enable-dp-lm-head"
DECODE, PREFILL = "--disaggregation-mode decode", "--disaggregation-mode prefill"
DECODE_CACHE = (
    f"{DECODE} --disaggregation-decode-enable-radix-cache --disaggregation-transfer-backend nixl"
)
LORA = "--enable-lora --max-lora-rank 8 --lora-target-modules q_proj"


def line_writer(folder):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}
    target = write_target(
        folder / "target", architectures=["Qwen3ForCausalLM"], dtype="bfloat16", **sizes
    )
    config = drafter_config(dtype="bfloat16")
    drafters = {
        "DFLASH": write_config(folder / "dflash" / "config.json", config).parent,
        "DSPARK": VENDORS["flat"](folder / "dspark"),
    }
    return lambda algorithm, flags: (
        f"python -m sglang.launch_server --model-path {target} {flags} "
        f"--speculative-algorithm {algorithm} --speculative-draft-model-path {drafters[algorithm]}"
    )
