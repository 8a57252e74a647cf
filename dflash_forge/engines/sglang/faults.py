"""SGLang's faults in reading a config and in starting. Each bound was read in the wheels."""

from __future__ import annotations

from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.engines import common_faults as common
from dflash_forge.engines.faults import KnownFault, Workaround
from dflash_forge.engines.setup import Setup, scaled_positions

FIRST = "0.5.11"
MODEL = "srt/models/dflash.py"
_MODEL_CONFIG = "srt/configs/model_config.py"
_LONGER_CONTEXT = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"


def _has_layer(setup: Setup, kind: str, *, causal: bool) -> bool:
    kinds, flags = (setup.effective.value(name) or () for name in ("layer_types", "is_causal"))
    return (kind, causal) in zip(kinds, flags, strict=False)


def _drafter_context(setup: Setup) -> int | None:
    value = setup.effective.value
    return scaled_positions(value("max_position_embeddings"), value("rope_scaling"))


def _context_too_short(setup: Setup) -> str:
    target, positions = setup.target, _drafter_context(setup)
    own = target and scaled_positions(target.max_position_embeddings, target.rope_scaling)
    served = setup.number("--context-length") or own
    is_allowed = (setup.flag(_LONGER_CONTEXT) or "").lower() in ("1", "true", "yes", "y")
    if is_allowed or not (positions and served and positions < served):
        return ""
    return f"its max_position_embeddings gives {positions:,} against {served:,}"


def _automatic_dtype(stated: str | None, model_type: str = "") -> str:
    if stated in ("float16", "bfloat16"):
        return stated
    return "bfloat16" if model_type.startswith("gemma") else "float16"


def _dtypes_differ(setup: Setup) -> str:
    if setup.forced_dtype or not setup.target or not setup.target.dtype:
        return ""
    drafter = _automatic_dtype(setup.spec.get("dtype"))
    target = _automatic_dtype(setup.target.dtype, setup.target_type)
    return "" if drafter == target else f"{drafter} for the drafter, {target} for the target"


CONFIG_FAULTS = (
    common.no_dflash(fixed=FIRST, source="srt/speculative/spec_info.py"),
    common.sliding_ignored(since=FIRST, fixed="0.5.14", source=MODEL),
    KnownFault(
        code="engine-will-ignore",
        since=FIRST,
        fixed="0.5.17",
        effect="weakens",
        does="does not read is_causal, and makes no full layer causal",
        source=MODEL,
        holds=lambda setup: _has_layer(setup, FULL, causal=True),
    ),
    KnownFault(
        code="engine-will-ignore",
        since="0.5.14",
        fixed="0.5.18",
        effect="weakens",
        does="makes sliding layers causal, whatever is_causal says",
        source=MODEL,
        holds=lambda setup: _has_layer(setup, SLIDING, causal=False),
    ),
    common.field_ignored("partial_rotary_factor", 1, since=FIRST, fixed="0.5.20", source=MODEL),
    common.field_ignored("attention_value_scale", 1, since=FIRST, fixed="0.5.20", source=MODEL),
    common.field_ignored("attention_sink_bias", False, since=FIRST, fixed="0.5.20", source=MODEL),
    common.field_ignored("has_own_lm_head", False, since=FIRST, fixed="1.0.1", source=MODEL),
    KnownFault(
        code="engine-will-ignore",
        since=FIRST,
        fixed="0.5.20",
        effect="weakens",
        does="skips a Domino drafter's projector",
        source=MODEL,
        holds=lambda setup: setup.effective.get("dflash_config.projector_type") == "domino",
    ),
    KnownFault(
        code="engine-too-old",
        since=FIRST,
        fixed="0.5.23",
        effect="stops",
        does="has only the silu activation for drafters",
        source=MODEL,
        holds=lambda setup: setup.effective.value("hidden_act") == "swigluoai",
    ),
    KnownFault(
        code="engine-too-old",
        since="0.5.14",
        fixed="1.0.1",
        effect="stops",
        does="fails on sliding layers whose window is only in dflash_config.swa_window_size",
        source="srt/speculative/dflash_utils.py",
        holds=lambda setup: (
            setup.key_of("sliding_window") == "dflash_config.swa_window_size"
            and not setup.effective.value("has_embed_tokens")
        ),
        fix="Or set sliding_window, and use_sliding_window to true.",
    ),
)

LAUNCH_FAULTS = (
    KnownFault(
        code="engine-radix-cache",
        since=FIRST,
        fixed="0.5.14",
        effect="stops",
        does="refuses speculation with the radix cache on a target with recurrent layers",
        source="srt/server_args.py",
        holds=lambda setup: (
            setup.target_is_recurrent
            and not setup.has_flag("--disable-radix-cache")
            and setup.flag("--mamba-scheduler-strategy") != "extra_buffer"
        ),
        workaround=lambda setup: Workaround(
            {"--disable-radix-cache": None}, cost="Shared prefixes are then computed anew."
        ),
    ),
    KnownFault(
        code="engine-context",
        since=FIRST,
        effect="stops",
        does="refuses a drafter whose context is shorter than the target's",
        source=_MODEL_CONFIG,
        holds=_context_too_short,
        workaround=lambda setup: Workaround(
            {"--context-length": str(_drafter_context(setup))},
            cost=f"Longer requests are then refused; to serve them, set {_LONGER_CONTEXT}=1 "
            "in place of the flag.",
        ),
    ),
    KnownFault(
        code="engine-dtype",
        since=FIRST,
        effect="stops",
        does="takes each model's dtype from its own config, and passes hidden states on uncast",
        source=_MODEL_CONFIG,
        holds=_dtypes_differ,
        workaround=lambda setup: Workaround({"--dtype": "bfloat16"}),
    ),
    common.remote_tokenizer(source="srt/hf_transformers/tokenizer.py"),
)
