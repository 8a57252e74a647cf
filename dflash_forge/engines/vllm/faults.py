"""vLLM's faults in reading a config and in starting. Each bound was read in the wheels."""

from __future__ import annotations

from dflash_forge.config.model import causal_layers
from dflash_forge.engines import common_faults as common
from dflash_forge.engines.effective import EffectiveConfig
from dflash_forge.engines.faults import KnownFault, Workaround
from dflash_forge.engines.setup import Flags, Setup, scaled_positions

FIRST = "0.20.0"
MODEL = "model_executor/models/qwen3_dflash.py"

# The defaults of `vllm serve`, as (--max-num-batched-tokens, --max-num-seqs): for GPUs of 70 GiB
# or more other than the A100, and for the rest.
_BATCH_DEFAULTS = ((8192, 1024), (2048, 256))
_INTERLEAVED_TARGETS = ("deepseek_v2", "deepseek_v3", "kimi_k2", "glm_moe_dsa")
_GROWING_ROPE = (None, "linear", "llama3", "ntk", "proportional")


def _taps(setup: Setup) -> list[int]:
    return list(setup.effective.value("target_layer_ids") or ())


def _tap_one_early(effective: EffectiveConfig) -> None:
    early = [tap - 1 for tap in effective.value("target_layer_ids")]
    effective.revise("target_layer_ids", early, "read one layer early")


def _causal(setup: Setup) -> list[bool]:
    return list(setup.effective.value("is_causal") or ())


def _needs_top_level_causality(setup: Setup) -> bool:
    kinds = setup.effective.value("layer_types") or ()
    without = causal_layers(kinds, setup.effective.get("dflash_config.causal"))
    return setup.key_of("is_causal") == "is_causal" and list(without) != _causal(setup)


def needs_v2_runner(setup: Setup) -> bool:
    return setup.is_dflash2 or len(set(setup.effective.value("layer_types") or ())) > 1


def _draft_slots(setup: Setup, default_requests: int) -> int:
    return ((setup.drafts or 1) - 1) * (setup.number("--max-num-seqs") or default_requests)


def _budget_is_spent(setup: Setup) -> str:
    for default_budget, requests in _BATCH_DEFAULTS:
        budget = setup.number("--max-num-batched-tokens") or default_budget
        if (slots := _draft_slots(setup, requests)) >= budget:
            return f"{setup.drafts} drafts take {slots:,} of {budget:,} tokens"
    return ""


def _larger_budget(setup: Setup) -> Workaround:
    budget = _draft_slots(setup, _BATCH_DEFAULTS[0][1]) + 2048
    return Workaround({"--max-num-batched-tokens": str(budget)})


def _overflows(setup: Setup) -> bool:
    dtype = setup.forced_dtype or (setup.target and setup.target.dtype)
    return dtype == "float16" and bool(setup.effective.value("conv_kernel_size"))


def _rope_scaling(setup: Setup) -> dict[str, object]:
    return dict(setup.effective.value("rope_scaling") or {})


def _rope_rows(setup: Setup) -> int | None:
    """The length of the drafter's RoPE table. YaRN builds it from the original length."""
    scaling = _rope_scaling(setup)
    positions = setup.effective.value("max_position_embeddings")
    if scaling.get("rope_type") == "yarn":
        positions = scaling.pop("original_max_position_embeddings", positions)
    return scaled_positions(positions, scaling) if isinstance(positions, int) else None


def _outruns_rope(setup: Setup) -> str:
    target, rows = setup.target, _rope_rows(setup)
    own = target and scaled_positions(target.max_position_embeddings, target.rope_scaling)
    served = setup.number("--max-model-len") or own
    if not (rows and served and rows < served):
        return ""
    return f"its max_position_embeddings covers {rows:,} positions, and {served:,} are served"


def _shorter_context(setup: Setup) -> Workaround:
    flags: Flags = {"--max-model-len": str(_rope_rows(setup))}
    return Workaround(flags, cost="Longer requests are then refused.")


CONFIG_FAULTS = (
    common.no_dflash(fixed=FIRST, source="model_executor/models/registry.py"),
    KnownFault(
        code="engine-taps-early",
        since=FIRST,
        fixed="0.22.0",
        effect="weakens",
        does="reads every tap one layer early",
        source="v1/worker/gpu_model_runner.py",
        holds=lambda setup: setup.key_of("target_layer_ids") == "dflash_config.target_layer_ids",
        workaround=lambda setup: Workaround(
            keys={"eagle_aux_hidden_state_layer_ids": [tap + 1 for tap in _taps(setup)]}
        ),
        fix="`dflash-forge export` adds that key when --for names this release.",
        reread=_tap_one_early,
    ),
    KnownFault(
        code="engine-too-old",
        since=FIRST,
        fixed="0.25.0",
        effect="stops",
        does="reads the taps and the mask id only inside dflash_config",
        source="v1/spec_decode/llm_base_proposer.py",
        holds=lambda setup: (
            setup.key_of("variant") == "architectures"
            and any(setup.key_of(name) == name for name in ("target_layer_ids", "mask_token_id"))
        ),
        fix="Or move them there.",
    ),
    KnownFault(
        code="engine-too-old",
        since="0.25.0",
        fixed="0.27.0",
        effect="stops",
        does="sizes fc for one tap a layer unless the taps are inside dflash_config",
        source=MODEL,
        holds=lambda setup: (
            setup.key_of("target_layer_ids") in ("target_layer_ids", "dspark_target_layer_ids")
            and len(_taps(setup)) != setup.effective.value("num_hidden_layers")
        ),
        fix="Or move them there.",
    ),
    KnownFault(
        code="engine-too-old",
        since="0.25.0",
        fixed="0.28.0",
        effect="risks",
        does="finds no mask id outside dflash_config in its V1 model runner, the default for "
        "hybrid targets",
        source="v1/spec_decode/llm_base_proposer.py",
        holds=lambda setup: (
            setup.key_of("variant") == "architectures"
            and setup.key_of("mask_token_id") == "mask_token_id"
            and not (needs_v2_runner(setup) or setup.effective.value("markov_rank"))
        ),
        fix="Or move it there.",
    ),
    common.sliding_ignored(since=FIRST, fixed="0.25.0", source=MODEL),
    KnownFault(
        code="engine-too-old",
        since="0.25.0",
        fixed="0.26.0",
        effect="stops",
        does="refuses a mix of sliding and full layers",
        source=MODEL,
        holds=lambda setup: len(set(setup.effective.value("layer_types") or ())) > 1,
    ),
    KnownFault(
        code="engine-will-ignore",
        since="0.25.0",
        fixed="0.26.0",
        effect="weakens",
        does="makes sliding layers causal only if dflash_config.causal says so",
        source="v1/worker/gpu/spec_decode/dflash/utils.py",
        holds=lambda s: set(_causal(s)) == {True} and not s.effective.get("dflash_config.causal"),
    ),
    KnownFault(
        code="engine-will-ignore",
        since=FIRST,
        fixed="0.23.0",
        effect="weakens",
        does="does not read dflash_config.causal",
        source="v1/spec_decode/dflash.py",
        holds=lambda setup: bool(setup.effective.get("dflash_config.causal")),
    ),
    KnownFault(
        code="engine-will-ignore",
        since=FIRST,
        fixed="0.28.0",
        effect="weakens",
        does="does not read is_causal",
        source=MODEL,
        holds=_needs_top_level_causality,
    ),
    KnownFault(
        code="engine-too-old",
        since=FIRST,
        fixed="0.29.0",
        effect="stops",
        does="does not read DFlash 2 in the speculators layout",
        source="transformers_utils/configs/speculators/algos.py",
        holds=lambda setup: setup.key_of("conv_kernel_size") == "conv_kernel_size",
    ),
    common.field_ignored("rope_is_neox_style", True, since=FIRST, fixed="0.29.0", source=MODEL),
    KnownFault(
        code="engine-differs",
        since="0.28.0",
        fixed="0.29.0",
        effect="weakens",
        does="gives the drafter its target's interleaved RoPE, whatever the config says",
        source="v1/worker/gpu/spec_decode/dflash/utils.py",
        holds=lambda setup: (
            setup.target_type.startswith(_INTERLEAVED_TARGETS)
            and setup.effective.value("rope_is_neox_style")
        ),
    ),
    KnownFault(
        code="rope-mrope",
        since=FIRST,
        fixed="0.29.0",
        effect="risks",
        does="refuses a drafter with mrope_section in its V1 model runner, the default for "
        "hybrid targets",
        source="v1/spec_decode/llm_base_proposer.py",
        holds=lambda setup: setup.effective.value("mrope_section") and not needs_v2_runner(setup),
        fix="Or remove mrope_section, which changes nothing for text.",
    ),
    common.field_ignored("attention_value_scale", 1, since=FIRST, fixed="0.31.0", source=MODEL),
    KnownFault(
        code="engine-too-old",
        since=FIRST,
        fixed="0.35.0",
        effect="ruins",
        does="refuses or ignores sample_from_anchor in a DFlash drafter",
        source="v1/worker/gpu/spec_decode/dflash/speculator.py",
        holds=lambda setup: (
            setup.effective.value("sample_from_anchor")
            and "sample_from_anchor" not in (setup.spec.variant_keys.defaults or {})
        ),
    ),
)

LAUNCH_FAULTS = (
    KnownFault(
        code="engine-token-budget",
        since=FIRST,
        fixed="0.28.0",
        effect="stops",
        does="raises at start when the drafts of all requests use up its token budget",
        source="config/vllm.py",
        holds=_budget_is_spent,
        workaround=_larger_budget,
        portable=True,
    ),
    KnownFault(
        code="engine-dtype",
        since="0.28.0",
        effect="ruins",
        does="runs the drafter in a float16 target's dtype, in which DFlash 2 overflows and "
        "nothing is accepted",
        source="v1/worker/gpu/spec_decode/speculator_config.py",
        holds=_overflows,
        workaround=lambda setup: Workaround({"--dtype": "bfloat16"}),
    ),
    KnownFault(
        code="engine-context",
        since="0.24.0",
        fixed="0.33.0",
        effect="risks",
        does="can crash on a request that is longer than the drafter's context",
        source="config/speculative.py",
        holds=_outruns_rope,
        workaround=_shorter_context,
    ),
    KnownFault(
        code="engine-context",
        since="0.33.0",
        effect="risks",
        does="cuts the served context to the drafter's, if that has YaRN or dynamic RoPE",
        source="config/vllm.py",
        holds=lambda s: _rope_scaling(s).get("rope_type") not in _GROWING_ROPE and _outruns_rope(s),
        workaround=_shorter_context,
    ),
    common.remote_tokenizer(source="tokenizers/hf.py"),
)
