"""SGLang's faults in lending the target's head, and its quantization, to a drafter."""

from __future__ import annotations

from dflash_forge.engines.faults import KnownFault, Workaround
from dflash_forge.engines.setup import Setup
from dflash_forge.engines.sglang.faults import FIRST, MODEL

_WORKER = "srt/speculative/dflash_worker_v2.py"
_OWN_QUANTIZATION = "--speculative-draft-model-quantization"
_UNQUANTIZED = Workaround({_OWN_QUANTIZATION: "unquant"})
# These read their settings from the checkpoint. The others can quantize as they load.
_NEED_SETTINGS = ("awq", "awq_marlin", "gptq", "gptq_marlin", "auto-round", "moe_wna16")
_KEEP_HEAD = "Or use a target whose lm_head is not quantized."


def _borrowed_head(setup: Setup) -> str | None:
    if not setup.target or setup.effective.value("has_own_lm_head"):
        return None
    return setup.target.quantized_head


def _is_dspark(setup: Setup) -> bool:
    return bool(setup.spec.get("markov_rank"))


def _splits_quantized_head(setup: Setup) -> bool:
    is_split = setup.launch is None or setup.tensor_parallel > 1
    has_own_path = setup.is_dflash2 or _is_dspark(setup)
    return bool(_borrowed_head(setup)) and is_split and not has_own_path


def _inherited_quantization(setup: Setup) -> str:
    method = (setup.flag("--quantization") or "unquant").lower()
    has_own = setup.has_flag(_OWN_QUANTIZATION) or setup.spec.quantization_config
    return "" if has_own or method == "unquant" else method


TARGET_FAULTS = (
    KnownFault(
        code="engine-target-head",
        since=FIRST,
        fixed="0.5.18",
        effect="stops",
        does="drafts with the target's lm_head as a plain matrix, and this one is quantized",
        source=_WORKER,
        holds=lambda setup: bool(_borrowed_head(setup)) and not _is_dspark(setup),
        fix=_KEEP_HEAD,
    ),
    KnownFault(
        code="engine-target-head",
        since=FIRST,
        fixed="0.5.19",
        effect="stops",
        does="gives DSpark the target's lm_head as a plain matrix, and this one is quantized",
        source="srt/models/dspark.py",
        holds=lambda setup: bool(_borrowed_head(setup)) and _is_dspark(setup),
        fix=_KEEP_HEAD,
    ),
    KnownFault(
        code="engine-target-head",
        since="0.5.18",
        effect="stops",
        does="refuses to draft with a target's quantized lm_head under tensor parallelism",
        source=_WORKER,
        holds=_splits_quantized_head,
        depends_on_launch=True,
        fix=f"Serve on one GPU, or with vLLM. {_KEEP_HEAD}",
    ),
    KnownFault(
        code="engine-target-head",
        since="0.5.19",
        effect="stops",
        does="cannot take DFlash 2's candidates from a target's lm_head of packed integers",
        source="srt/layers/logits_processor.py",
        holds=lambda setup: setup.is_dflash2 and _borrowed_head(setup) == "packed",
        fix=f"Serve with vLLM. {_KEEP_HEAD}",
    ),
    KnownFault(
        code="engine-target-head",
        since="0.5.19",
        fixed="1.0.1",
        effect="stops",
        does="cannot take DFlash 2's candidates from Gemma's tied lm_head",
        source=MODEL,
        holds=lambda setup: setup.is_dflash2 and setup.target_type.startswith("gemma"),
    ),
    KnownFault(
        code="engine-quantization",
        since=FIRST,
        effect="stops",
        does="applies --quantization to the drafter too, and finds no settings for that method",
        source="srt/model_loader/weight_utils.py",
        holds=lambda s: _inherited_quantization(s) in _NEED_SETTINGS and s.flag("--quantization"),
        workaround=lambda setup: _UNQUANTIZED,
    ),
    KnownFault(
        code="engine-quantization",
        since=FIRST,
        effect="risks",
        does="applies --quantization to the drafter too, which then fails to load or is "
        "quantized as it loads",
        source="srt/server_args.py",
        holds=lambda s: (method := _inherited_quantization(s)) not in _NEED_SETTINGS and method,
        workaround=lambda setup: _UNQUANTIZED,
    ),
)
