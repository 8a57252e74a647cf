"""vLLM: how it reads a config and a launch line, and the conditions of its faults."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dflash_forge.config.model import FULL, SLIDING, causal_layers
from dflash_forge.core.findings import Finding, listed
from dflash_forge.drafters.dspark import VARIANT as DSPARK
from dflash_forge.engines import hf_config
from dflash_forge.engines.conditions import as_full_attention
from dflash_forge.engines.effective import EffectiveConfig, NoValue
from dflash_forge.engines.launch.syntax import (
    Speculation,
    Switch,
    is_variable,
    refused,
    whole_number,
)
from dflash_forge.engines.setup import Flags, Setup, scaled_positions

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
_INTERLEAVED_TARGETS = ("deepseek_v2", "deepseek_v3", "kimi_k2", "glm_moe_dsa")
# By model_type: whose class sets supports_aux_hidden_states_over_pp, from the first or later.
_PIPELINES = {
    "always": "llama|mistral|qwen[23]|deepseek_v4",
    "later": "gemma4(_text)?|gpt_oss",
    "none": r"qwen3_(5\w*|next|moe)|deepseek_v(2|3|32)|kimi_k2|glm_moe_dsa|glm5_next\w*|minimax_m2"
    r"|nemotron_h|laguna|mimo_v2\w*|muse_glimmer\w*",
}
_EXPERT_TARGETS = "moe|deepseek_v|kimi_k|gpt_oss|minimax_m|qwen3_next|glm5_next|mixtral"
_CONFIG = "--speculative-config"
_COUNT = "num_speculative_tokens"
_SHORTHANDS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": _COUNT}
_REMOVED = ("--speculative-model", "--num-speculative-tokens")
_MEANS_MODEL = re.compile("(draft|speculative)_model(_path)?|model_path")
# The fields of SpeculativeConfig in any release that was read. It forbids all others.
_SETTING = re.compile(
    "method|custom_method|model|subfolder|(code_)?revision|quantization|enforce_eager|max_model_len"
    "|num_speculative_tokens(_per_batch_size)?|(attention|moe)_backend|kv_cache_dtype"
    "|(draft_)?tensor_parallel_size|(draft|target)_(model|parallel)_config|speculator_options"
    "|draft_(load_config|sample_method|temperature_scale|lm_head_quantization|enable_eplb)"
    "|draft_decode_context_parallel_size|resolved_draft_num_redundant_experts|parallel_drafting"
    "|disable_(padded_drafter_batch|eagle_block_drop|lookahead_block_hashes)|speculative_token_tree"
    "|use_(local_argmax_reduction|heterogeneous_vocab)|enable_adaptive_verification"
    "|rejection_sample_method|synthetic_acceptance_(length|rates)|prompt_lookup_(min|max)"
    "|prefill_(context_kv_only|skip_draft_verification)|index_share_for_mtp_iteration"
    "|suffix_decoding_(max_(cached_requests|spec_factor|tree_depth)|min_token_prob|corpus_tokens)"
    "|fly_(entropy_(threshold|top_k)|window_size)|dspark_draft_topk|xpress_topc"
)
_OF_ONE_DRAFTER = re.compile(
    "revision|code_revision|subfolder|quantization|parallel_drafting|speculative_token_tree"
    "|index_share_for_mtp_iteration|num_speculative_tokens_per_batch_size|tensor_parallel_size"
    "|(prompt_lookup|suffix_decoding|dspark|xpress)_.*"
)
# Without it only the prompt's states are written. vLLM has it from 0.24.0.
EXTRACTION_REQUEST = {"kv_transfer_params": {"include_output_tokens": True}}


def read(effective: EffectiveConfig) -> None:
    if effective.is_speculators_layout:
        _read_speculators_layout(effective)
    else:
        _read_zlab_layout(effective)
    effective.take_fields("both_layouts")
    effective.require_taps_in_target(lowest=-1)
    effective.source = "model_executor/models/interfaces.py"
    effective.capture_in_layer_order()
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
    variant = effective.require_architecture()
    hf_config.load_in_server(effective, "transformers_utils/config.py")
    _read_taps(effective)
    effective.take_fields("zlab_layout")
    _read_attention(effective)
    if variant == "dflash2":
        effective.take_fields("dflash2")
        effective.require_dflash2_keys("dflash_config.")
    elif variant == "laguna" and len(set(effective.value("layer_types"))) > 1:
        effective.source = "model_executor/models/laguna_dflash.py"
        effective.stop(
            "engine-unsupported",
            "needs every layer of a Laguna drafter to have the same type",
            "Check layer_types against the drafter's training config.",
        )
    if variant in (None, "dspark") and any("DSpark" in name for name in effective.architectures):
        if effective.is_vendors_dspark("Qwen3OmniDSparkModel"):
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
    default = False if effective.get("model_type") == hf_config.MUSE else None
    effective.use_causality("is_causal", "dflash_config.causal", default=default)
    kinds = effective.value("layer_types")
    if effective.get("dflash_config.use_swa") and SLIDING not in kinds:
        effective.set("layer_types", [SLIDING] * len(kinds), key="dflash_config.use_swa")
    effective.use_plain_layer_types()
    if effective.has("dflash_config.swa_window_size"):
        effective.take("sliding_window", "dflash_config.swa_window_size")
    effective.require_window()


def _read_markov_head(effective: EffectiveConfig) -> None:
    effective.take_fields("dspark")
    rank = effective.value("markov_rank")
    if rank is None:
        effective.stop_without("markov_rank")
    if rank == 0:  # there is no head, so no kind is wrong
        effective.take_nested_first("markov_head_type")
    else:
        effective.set("markov_head_type", "vanilla", note="it has no other")


def _read_speculators_layout(effective: EffectiveConfig) -> None:
    effective.take_fields("speculators_layout")
    for key in _SPECULATORS_KEYS:
        if not effective.has(key):
            fix = "Write a whole config with `dflash-forge export`."
            effective.stop("config-key-missing", f"needs {key} in the speculators layout", fix)
    effective.take_speculators_taps()
    variant = effective.value("variant")
    if variant == "dflash2":
        effective.require_dflash2_keys("")
    elif variant == "dspark":
        _read_markov_head(effective)

    # The inner object is copied as it stands: no config class fills or clears anything.
    inner = "transformer_layer_config."
    defaults = dict.fromkeys(hf_config.QWEN3_DEFAULTS) | {"attention_bias": False}
    hf_config.load_as_written(effective, inner, defaults, theta=1_000_000.0)
    effective.take("rope_is_neox_style", f"{inner}is_neox_style", default=True)
    effective.require_window()
    effective.use_causality(f"{inner}is_causal")
    if variant in ("dflash", "dflash2") and effective.values["is_causal"].key is None:
        key = "sliding_window_non_causal"
        is_causal = False if effective.get(key, True) else None
        flags = list(causal_layers(effective.value("layer_types"), is_causal))
        effective.set("is_causal", flags, key=key if effective.has(key) else None)


def taps_plus_one(setup: Setup) -> list[int]:
    return [tap + 1 for tap in setup.value("target_layer_ids")]


def has_one_tap_a_layer(setup: Setup) -> bool:
    return bool(len(setup.value("target_layer_ids")) == setup.value("num_hidden_layers"))


def has_top_level_taps_or_mask(setup: Setup) -> bool:
    keys = {setup.key_of("target_layer_ids"), setup.key_of("mask_token_id")}
    return not keys.isdisjoint({"target_layer_ids", "mask_token_id", "dspark_noise_token_id"})


def always_causal(setup: Setup) -> list[bool]:
    return [True] * len(setup.value("layer_types"))


def never_causal(setup: Setup) -> list[bool]:
    return [False] * len(setup.value("layer_types"))


def causality_without_is_causal(setup: Setup) -> list[bool]:
    kinds = setup.value("layer_types")
    if setup.key_of("layer_types") == "dflash_config.use_swa":
        kinds = [FULL] * len(kinds)
    return list(causal_layers(kinds, setup.config("dflash_config.causal")))


def is_causal_matters(setup: Setup) -> bool:
    return bool(causality_without_is_causal(setup) != setup.value("is_causal"))


def has_causal_key_on(setup: Setup) -> bool:
    return bool(setup.config("is_causal") or setup.config("dflash_config.causal"))


def as_full_with_nested_causality(setup: Setup) -> dict[str, Any]:
    flags = always_causal if setup.config("dflash_config.causal") else never_causal
    return as_full_attention(setup) | {"is_causal": flags(setup)}


def target_is_neox_style(setup: Setup) -> bool:
    return not setup.target_type.startswith(_INTERLEAVED_TARGETS)


def rope_styles_differ(setup: Setup) -> bool:
    return bool(setup.value("rope_is_neox_style")) != target_is_neox_style(setup)


def variant_drafts_from_anchor(setup: Setup) -> bool:
    return "sample_from_anchor" in (setup.stated.variant_keys.defaults or {})


def needs_v2_runner(setup: Setup) -> bool:
    return setup.is_dflash2 or setup.has_mixed_layers or setup.own_method == "dspark"


def pipeline_support(setup: Setup) -> str | None:
    kinds = (kind for kind, types in _PIPELINES.items() if re.fullmatch(types, setup.target_type))
    return next(kinds, None)


def target_has_experts(setup: Setup) -> bool:
    is_known = re.search(_EXPERT_TARGETS, setup.target_type)
    return bool(is_known) or setup.has_flag("--enable-expert-parallel")


def context_group_splits_heads(setup: Setup) -> bool:
    """The GPUs that share a context must hold the same KV heads. vLLM checks only the target's."""
    group = setup.number("--decode-context-parallel-size")
    heads = setup.value("num_key_value_heads")
    return bool(group and heads and group > max(1, setup.tensor_parallel // heads))


def has_sliding_or_recurrent_cache(setup: Setup) -> bool:
    kinds = (*setup.value("layer_types"), *(setup.target.layer_types if setup.target else ()))
    return SLIDING in kinds or (setup.target_is_recurrent and setup.own_method == "dflash")


def has_plain_class(setup: Setup) -> bool:
    """Other classes may have parameters that we do not know."""
    plain = {"DFlashDraftModel", "DFlash2DraftModel", "DFlashSpeculator"}
    return not plain.isdisjoint(setup.effective.architectures)


def training_tensors(setup: Setup) -> str:
    names = setup.anatomy.ignored if setup.anatomy else ()
    return listed([name for name in names if not name.endswith("rotary_emb.inv_freq")])


def vocabulary_differs(setup: Setup) -> bool:
    return bool(setup.target and setup.stated.vocab_size not in (None, setup.target.vocab_size))


def runs_in_float16(setup: Setup) -> bool:
    return (setup.forced_dtype or (setup.target and setup.target.dtype)) == "float16"


def other_dtype(setup: Setup) -> str:
    """The drafter's, if it is not bfloat16. Only where the config has none do the weights count."""
    place = "transformer_layer_config." if setup.effective.is_speculators_layout else ""
    stated = setup.config(f"{place}dtype") or setup.config(f"{place}torch_dtype")
    dtype = stated or (setup.anatomy and setup.anatomy.dtype)
    return f"this one is {dtype}" if dtype not in (None, "bfloat16") else ""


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


def larger_kv_page(setup: Setup) -> str:
    own, targets = _cached_values(setup) or (0, 0)
    return f"{own:,} values a token and GPU, against {targets:,}" if own > targets else ""


def indivisible_kv_page(setup: Setup) -> str:
    own, targets = _cached_values(setup) or (1, 1)
    return f"{own:,} values against {targets:,}" if own < targets and targets % own else ""


def other_kv_page(setup: Setup) -> str:
    own, targets = _cached_values(setup) or (0, 0)
    is_latent = re.match("deepseek|kimi|glm_moe_dsa", setup.target_type)  # which is exempt
    return f"{own:,} values against {targets:,}" if own != targets and not is_latent else ""


def _draft_slots(setup: Setup, default_requests: int) -> int:
    return ((setup.drafts or 1) - 1) * (setup.number("--max-num-seqs") or default_requests)


def spent_token_budget(setup: Setup) -> str:
    for default_budget, requests in _BATCH_DEFAULTS:
        budget = setup.number("--max-num-batched-tokens") or default_budget
        if (slots := _draft_slots(setup, requests)) >= budget:
            return f"{setup.drafts} drafts take {slots:,} of {budget:,} tokens"
    return ""


def blocks_past_token_budget(setup: Setup) -> str:
    """With the defaults of small and of large GPUs alike."""
    for default_budget, default_requests in reversed(_BATCH_DEFAULTS):
        budget = setup.number("--max-num-batched-tokens") or default_budget
        requests = setup.number("--max-num-seqs") or default_requests
        if (needed := requests * ((setup.drafts or 1) + 1)) <= budget:
            return ""
    return f"{requests:,} requests take {needed:,} of {budget:,} tokens"


def ample_token_budget(setup: Setup) -> int:
    requests = setup.number("--max-num-seqs") or _BATCH_DEFAULTS[0][1]
    return _draft_slots(setup, requests) + max(2048, 2 * requests)


def rope_type(setup: Setup) -> str:
    return (setup.value("rope_scaling") or {}).get("rope_type") or "default"


def rope_rows(setup: Setup) -> int | None:
    """The length of the drafter's RoPE table. YaRN builds it from the original length."""
    scaling = dict(setup.value("rope_scaling") or {})
    positions = setup.value("max_position_embeddings")
    if rope_type(setup) == "yarn":
        positions = scaling.pop("original_max_position_embeddings", positions)
    return scaled_positions(positions, scaling) if isinstance(positions, int) else None


def context_past_rope(setup: Setup) -> str:
    rows = rope_rows(setup)
    if not (served := setup.context_past(rows, "--max-model-len")):
        return ""
    return f"its max_position_embeddings covers {rows:,} positions, and {served:,} are served"


def _dotted(flags: Flags) -> list[str]:
    return [name for name in flags if name.startswith(f"{_CONFIG}.")]


def _json_or_text(text: str | None) -> Any:
    try:
        return json.loads(re.sub(r"(:\s*)(\$\w+|\$\{\w+\})", r'\1"\2"', text or ""))
    except (ValueError, RecursionError):
        return text


def _stated_settings(flags: Flags) -> dict[str, Any] | None:
    """Dotted flags replace the whole JSON object. None if it is no object."""
    dotted = {name.partition(".")[2]: _json_or_text(flags[name]) for name in _dotted(flags)}
    settings = dotted or _json_or_text(flags.get(_CONFIG, "{}"))
    if not isinstance(settings, dict):
        return None
    return {key.replace("-", "_"): value for key, value in settings.items()}


def _settings(flags: Flags) -> dict[str, Any]:
    shorthands = {key: flags[name] for name, key in _SHORTHANDS.items() if name in flags}
    return (_stated_settings(flags) or {}) | shorthands


def _method(settings: dict[str, Any]) -> str | None:
    """Without a method, it looks for the word in the drafter's path."""
    words = (word for word in ("dflash", "dspark") if word in str(settings.get("model")).lower())
    return settings.get("method") or next(words, None)


def speculation(flags: Flags) -> Speculation:
    """As engine/arg_utils.py and utils/argparse_utils.py read the line."""
    settings = _settings(flags)
    method, model, revision = (
        str(settings[key]) if settings.get(key) else None for key in ("method", "model", "revision")
    )
    return Speculation(
        method=method,
        is_dflash=_method(settings) in ("dflash", "dspark"),
        drafter=model or flags.get(_REMOVED[0]),
        drafter_revision=revision,
        drafts=whole_number(settings.get(_COUNT)),
        faults=tuple(_refusals(flags, settings)),
        detects_method=bool(model) and not _method(settings),
    )


def _refusals(flags: Flags, settings: dict[str, Any]) -> Iterator[Finding]:
    stated = _stated_settings(flags)
    if stated is None and not is_variable(flags[_CONFIG]):
        yield refused(
            f"The value of {_CONFIG} is not a JSON object: {flags[_CONFIG]}",
            "Put it in single quotes, with double quotes inside.",
        )
    for name in (name for name in _REMOVED if name in flags):
        yield refused(f"No vLLM release with DFlash has {name}.", f"Use {_CONFIG}.")
    for name, key in _SHORTHANDS.items():
        if name in flags and key in (stated or ()):
            yield refused(f"vLLM refuses {name} beside {key} in {_CONFIG}.", "Keep one of them.")
    if settings.get("model") and _COUNT not in settings and _method(settings) != "dspark":
        yield refused(
            f"vLLM needs {_COUNT}; it does not read the drafter's block_size.",
            f"Add it to {_CONFIG}: one less than block_size.",
        )
    for key in filter(_MEANS_MODEL.fullmatch, settings):
        yield refused(f"vLLM refuses {key} inside {_CONFIG}.", "Call it model.")
    if (method := str(settings.get("method"))).lower() in {"dflash", "dspark"} - {method}:
        yield refused(f"vLLM refuses the method {method}.", f"Write {method.lower()}.")
    if "tensor_parallel_size" in settings:
        message = f"vLLM refuses tensor_parallel_size inside {_CONFIG}."
        yield refused(message, "Call it draft_tensor_parallel_size.")
    if _splits_otherwise(flags, settings):
        message = "vLLM refuses a draft_tensor_parallel_size other than 1 or the target's."
        yield refused(message, "Remove it.")


def _splits_otherwise(flags: Flags, settings: dict[str, Any]) -> bool:
    size = whole_number(settings.get("draft_tensor_parallel_size"))
    targets = whole_number(flags.get("--tensor-parallel-size", 1))
    return targets is not None and size not in (None, 1, targets)


def switch(flags: Flags, drafter: str, drafts: int) -> Switch:
    former, own = _settings(flags), {"method": "dflash", "model": drafter, _COUNT: drafts}
    dropped = [
        key
        for key, value in former.items()
        if key not in own
        and (_OF_ONE_DRAFTER.fullmatch(key) or _MEANS_MODEL.fullmatch(key) or is_variable(value))
    ]
    if _splits_otherwise(flags, former):
        dropped.append("draft_tensor_parallel_size")
    kept = {key: value for key, value in former.items() if key not in (*own, *dropped)}
    return Switch(
        {_CONFIG: json.dumps(own | kept, ensure_ascii=False)},
        dropped=(*_dotted(flags), *_SHORTHANDS, *_REMOVED),
        dropped_settings=tuple(dropped),
    )


def extraction_arguments(
    target: str, revision: str | None, layers: Sequence[int], folder: Path, longest: int, gpus: int
) -> list[str]:
    """Start a server that writes the states of the target's `layers` to files.

    `layers` are zero-based outputs. vLLM counts the embedding as 0, so it takes one more.
    """
    speculative = {
        "method": "extract_hidden_states",
        _COUNT: 1,
        "draft_model_config": {
            "hf_config": {"eagle_aux_hidden_state_layer_ids": [layer + 1 for layer in layers]}
        },
    }
    transfer = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": str(folder)},
    }
    arguments = ["vllm", "serve", target, "--host", "127.0.0.1"]
    if revision:
        arguments += ["--revision", revision]
    if gpus > 1:  # heads divide by a power of two, and pipelines do not pass these states on
        arguments += ["--tensor-parallel-size", str(1 << (gpus.bit_length() - 1))]
    # The states are cached like keys and values, so a full-length context would not fit.
    arguments += ["--max-model-len", str(longest), "--no-enable-chunked-prefill"]
    # From 0.28 to 0.34 it is on for hybrid targets, and then needs chunked prefill.
    arguments += ["--no-enable-prefix-caching"]
    arguments += [_CONFIG, json.dumps(speculative)]
    return [*arguments, "--kv-transfer-config", json.dumps(transfer)]


def _line_settings(setup: Setup) -> dict[str, Any]:
    return _settings(setup.launch.flags) if setup.launch else {}


def _setting_names(setup: Setup) -> list[str]:
    return [re.split("[.+]", key)[0] for key in _line_settings(setup) if not is_variable(key)]


def unknown_settings(setup: Setup) -> str:
    """Another name for the model is refused with its own advice."""
    others = (name for name in _setting_names(setup) if not _SETTING.fullmatch(name))
    return listed([name for name in others if not _MEANS_MODEL.fullmatch(name)])


def settings_among(setup: Setup, names: Sequence[str]) -> str:
    return listed([name for name in _setting_names(setup) if name in names])


def settings_on(setup: Setup) -> list[str]:
    return [key for key, value in _line_settings(setup).items() if str(value).lower() == "true"]


def scheduled_counts(setup: Setup) -> list[Any]:
    ranges = _line_settings(setup).get(f"{_COUNT}_per_batch_size")
    return [x[-1] for x in ranges if isinstance(x, list) and x] if isinstance(ranges, list) else []


def lacks_method(setup: Setup) -> bool:
    return bool(setup.launch and speculation(setup.launch.flags).detects_method)


def lacks_count(setup: Setup) -> bool:
    settings = _line_settings(setup)
    return bool(settings.get("model")) and _COUNT not in settings and _method(settings) == "dspark"


def draft_backend(setup: Setup) -> str:
    return str(_line_settings(setup).get("attention_backend")).upper()


def target_backend(setup: Setup) -> str:
    named = setup.flag("--attention-backend") or setup.flag("--attention-config.backend")
    return str(named).upper()


def quantizes_drafter(setup: Setup) -> bool:
    return bool(_line_settings(setup).get("quantization")) and not setup.stated.quantization_config


def other_method(setup: Setup) -> str:
    stated = str(_line_settings(setup).get("method"))
    return f"the line says {stated}" if {stated, setup.own_method} == {"dflash", "dspark"} else ""


def flags_with_own_method(setup: Setup) -> Flags:
    if setup.has_flag(f"{_CONFIG}.method"):
        return {f"{_CONFIG}.method": setup.own_method}
    try:
        settings = {**json.loads(setup.flag(_CONFIG) or "{}"), "method": setup.own_method}
    except (ValueError, TypeError):  # it holds a shell variable
        settings = {"method": setup.own_method}
    return {_CONFIG: json.dumps(settings, ensure_ascii=False)}
