"""How vLLM reads a config, and the conditions of its faults that are no plain comparison."""

from __future__ import annotations

from dflash_forge.config.model import SLIDING, causal_layers
from dflash_forge.core.findings import listed
from dflash_forge.drafters.dspark import VARIANT as DSPARK
from dflash_forge.engines import config_class
from dflash_forge.engines import config_rules as rules
from dflash_forge.engines.conditions import predicate
from dflash_forge.engines.effective import EffectiveConfig, NoValue
from dflash_forge.engines.setup import Setup, scaled_positions

_SPECULATORS_KEYS = (
    "aux_hidden_state_layer_ids",
    "mask_token_id",
    "speculators_config.proposal_methods",
    "speculators_config.verifier.name_or_path",
    "transformer_layer_config",
)
# In the order in which they are tried, with what each adds to a layer's number.
_TAP_KEYS = {
    "eagle_aux_hidden_state_layer_ids": 1,
    "dflash_config.target_layer_ids": 0,
    "dspark_target_layer_ids": 0,
    "target_layer_ids": 0,
}
# The defaults of `vllm serve`, as (--max-num-batched-tokens, --max-num-seqs): for GPUs of 70 GiB
# or more other than the A100, and for the rest.
_BATCH_DEFAULTS = ((8192, 1024), (2048, 256))


def read(effective: EffectiveConfig) -> None:
    if rules.is_speculators_layout(effective):
        _read_speculators_layout(effective)
    else:
        _read_zlab_layout(effective)
    effective.take_fields("both_layouts")
    rules.require_taps_in_target(effective, lowest=-1)
    effective.source = "model_executor/models/interfaces.py"
    rules.capture_in_layer_order(effective)
    if effective.value("mask_token_id") is None:
        effective.source = "v1/worker/gpu/spec_decode/utils.py"
        effective.stop("mask-missing", "refuses a drafter without a mask id", "Set mask_token_id.")
    section, head_dim = effective.value("mrope_section"), effective.value("head_dim")
    pairs = int((head_dim or 0) * (effective.value("partial_rotary_factor") or 1)) // 2
    if section and head_dim and sum(section) != pairs:
        effective.source = "model_executor/layers/rotary_embedding/mrope.py"
        message = f"needs mrope_section to add up to {pairs}, not {sum(section)}"
        effective.stop("rope-mrope", message, "Remove mrope_section and mrope_interleaved.")
    if effective.value("hidden_act") not in ("silu", None):
        effective.source = "model_executor/models/qwen3.py"
        fix = "Use another engine if the drafter was really trained with it."
        effective.stop("hidden-act-unusual", "has only the silu activation for drafters", fix)


def _read_zlab_layout(effective: EffectiveConfig) -> None:
    effective.source = "model_executor/models/registry.py"
    variant = rules.require_architecture(effective)
    config_class.load_by_model_type(effective)
    _read_taps(effective)
    effective.take_fields("zlab_layout")
    _read_attention(effective)
    if variant == "dflash2":
        effective.take_fields("dflash2")
        rules.require_dflash2_keys(effective, "dflash_config.")
    elif variant == "laguna" and len(set(effective.value("layer_types"))) > 1:
        effective.source = "model_executor/models/laguna_dflash.py"
        effective.stop(
            "engine-unsupported",
            "needs every layer of a Laguna drafter to have the same type",
            "Check layer_types against the drafter's training config.",
        )
    if variant in (None, "dspark") and any("DSpark" in name for name in effective.architectures):
        if rules.is_vendors_dspark(effective, "Qwen3OmniDSparkModel"):
            for field in DSPARK.fields:
                effective.set(field.name, NoValue.UNKNOWN)
        else:
            _read_markov_head(effective)
        effective.take_fields("dspark_anchor")
        return
    effective.take_fields("anchor")
    stated = {effective.get(f"{place}sample_from_anchor") for place in ("dflash_config.", "")}
    if stated == {True, False}:
        message = "refuses two different values of sample_from_anchor"
        effective.stop("config-conflict", message, "Keep one of them.")


def _read_taps(effective: EffectiveConfig) -> None:
    effective.source = "v1/worker/gpu/spec_decode/eagle/eagle3_utils.py"
    for key, offset in _TAP_KEYS.items():
        if ids := effective.get(key):
            effective.set("target_layer_ids", [layer - offset for layer in ids], key=key)
            return
    depth = effective.target.num_hidden_layers if effective.target else None
    usual = [1, depth // 2 - 1, depth - 4] if depth else NoValue.ELSEWHERE
    effective.set("target_layer_ids", usual, note="the usual EAGLE-3 layers of a target")
    if effective.value("num_hidden_layers") != 3:
        message = "sizes fc for one tap per drafter layer, then feeds it EAGLE-3's three"
        effective.stop("taps-missing", message, "Set dflash_config.target_layer_ids.")


def _read_attention(effective: EffectiveConfig) -> None:
    # Causality follows the listed types, even where use_swa then makes every layer slide.
    rules.use_causality(effective, "is_causal", "dflash_config.causal")
    kinds = effective.value("layer_types")
    if effective.get("dflash_config.use_swa") and SLIDING not in kinds:
        effective.set("layer_types", [SLIDING] * len(kinds), key="dflash_config.use_swa")
    rules.use_plain_layer_types(effective)
    if effective.has("dflash_config.swa_window_size"):
        effective.take("sliding_window", "dflash_config.swa_window_size")
    rules.require_window(effective)


def _read_markov_head(effective: EffectiveConfig) -> None:
    effective.take_fields("dspark")
    rank = effective.value("markov_rank")
    if rank is None:
        rules.stop_without(effective, "markov_rank")
    effective.set("markov_head_type", "vanilla" if rank else None, note="it has no other")


def _read_speculators_layout(effective: EffectiveConfig) -> None:
    effective.take_fields("speculators_layout")
    for key in _SPECULATORS_KEYS:
        if not effective.has(key):
            fix = "Write a whole config with `dflash-forge export`."
            effective.stop("config-key-missing", f"needs {key} in the speculators layout", fix)
    rules.take_speculators_taps(effective)
    variant = effective.value("variant")
    if variant == "dflash2":
        rules.require_dflash2_keys(effective, "")
    elif variant == "dspark":
        _read_markov_head(effective)

    # The inner object is copied as it stands: no config class fills or clears anything.
    inner = "transformer_layer_config."
    defaults = dict.fromkeys(config_class.QWEN3_DEFAULTS) | {"attention_bias": False}
    config_class.load_as_written(effective, inner, defaults, theta=1_000_000.0)
    effective.take("rope_is_neox_style", f"{inner}is_neox_style", default=True)
    rules.require_window(effective)
    rules.use_causality(effective, f"{inner}is_causal")
    if variant in ("dflash", "dflash2") and effective.values["is_causal"].key is None:
        key = "sliding_window_non_causal"
        flags = list(causal_layers(effective.value("layer_types"), not effective.get(key, True)))
        note = f"{key} is applied to full layers too"
        effective.set("is_causal", flags, key=key if effective.has(key) else None, note=note)


@predicate
def taps_minus_one(setup: Setup) -> list[int]:
    return [tap - 1 for tap in setup.value("target_layer_ids")]


@predicate
def taps_plus_one(setup: Setup) -> list[int]:
    return [tap + 1 for tap in setup.value("target_layer_ids")]


@predicate
def has_one_tap_a_layer(setup: Setup) -> bool:
    return bool(len(setup.value("target_layer_ids")) == setup.value("num_hidden_layers"))


@predicate
def has_top_level_taps_or_mask(setup: Setup) -> bool:
    return any(setup.key_of(name) == name for name in ("target_layer_ids", "mask_token_id"))


@predicate
def is_causal_matters(setup: Setup) -> bool:
    without = causal_layers(setup.value("layer_types"), setup.config("dflash_config.causal"))
    return bool(list(without) != setup.value("is_causal"))


@predicate
def variant_drafts_from_anchor(setup: Setup) -> bool:
    return "sample_from_anchor" in (setup.spec.variant_keys.defaults or {})


@predicate
def needs_v2_runner(setup: Setup) -> bool:
    return setup.is_dflash2 or setup.has_mixed_layers


@predicate
def has_plain_class(setup: Setup) -> bool:
    """Other classes may have parameters that we do not know."""
    plain = {"DFlashDraftModel", "DFlash2DraftModel", "DFlashSpeculator"}
    return not plain.isdisjoint(setup.effective.architectures)


@predicate
def training_tensors(setup: Setup) -> str:
    names = setup.anatomy.ignored if setup.anatomy else ()
    return listed([name for name in names if not name.endswith("rotary_emb.inv_freq")])


@predicate
def vocabulary_differs(setup: Setup) -> bool:
    return bool(setup.target and setup.spec.vocab_size not in (None, setup.target.vocab_size))


@predicate
def runs_in_float16(setup: Setup) -> bool:
    return (setup.forced_dtype or (setup.target and setup.target.dtype)) == "float16"


def _cached_values(setup: Setup) -> tuple[int, int] | None:
    """Of one token in one attention layer on one GPU: the drafter's, and the target's."""
    if not (target := setup.target):
        return None
    heads, width = target.num_key_value_heads, 2 * (target.head_dim or 0)
    if target.cache:
        heads, width = target.cache.kv_heads, target.cache.values_per_head
    own_heads, own_width = setup.value("num_key_value_heads"), 2 * (setup.value("head_dim") or 0)
    if not (heads and width and own_heads and own_width):
        return None
    gpus = setup.tensor_parallel
    return max(1, own_heads // gpus) * own_width, max(1, heads // gpus) * width


@predicate
def larger_kv_page(setup: Setup) -> str:
    own, targets = _cached_values(setup) or (0, 0)
    return f"{own:,} values a token and GPU, against {targets:,}" if own > targets else ""


@predicate
def indivisible_kv_page(setup: Setup) -> str:
    own, targets = _cached_values(setup) or (1, 1)
    return f"{own:,} values against {targets:,}" if own < targets and targets % own else ""


def _draft_slots(setup: Setup, default_requests: int) -> int:
    return ((setup.drafts or 1) - 1) * (setup.number("--max-num-seqs") or default_requests)


@predicate
def spent_token_budget(setup: Setup) -> str:
    for default_budget, requests in _BATCH_DEFAULTS:
        budget = setup.number("--max-num-batched-tokens") or default_budget
        if (slots := _draft_slots(setup, requests)) >= budget:
            return f"{setup.drafts} drafts take {slots:,} of {budget:,} tokens"
    return ""


@predicate
def ample_token_budget(setup: Setup) -> int:
    return _draft_slots(setup, _BATCH_DEFAULTS[0][1]) + 2048


@predicate
def rope_type(setup: Setup) -> str:
    return (setup.value("rope_scaling") or {}).get("rope_type") or "default"


@predicate
def rope_rows(setup: Setup) -> int | None:
    """The length of the drafter's RoPE table. YaRN builds it from the original length."""
    scaling = dict(setup.value("rope_scaling") or {})
    positions = setup.value("max_position_embeddings")
    if rope_type(setup) == "yarn":
        positions = scaling.pop("original_max_position_embeddings", positions)
    return scaled_positions(positions, scaling) if isinstance(positions, int) else None


@predicate
def context_past_rope(setup: Setup) -> str:
    rows, served = rope_rows(setup), setup.served_positions("--max-model-len")
    if not (rows and served and rows < served):
        return ""
    return f"its max_position_embeddings covers {rows:,} positions, and {served:,} are served"
