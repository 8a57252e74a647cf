"""Rules on keys: those that have more than one place, and those that no field explains."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

from dflash_forge.config.dialects import LAYERS
from dflash_forge.config.fields import NESTED
from dflash_forge.config.model import StatedConfig, same
from dflash_forge.config.provenance import NOTE_KEY
from dflash_forge.config.rope import ROPE_PARAMETERS
from dflash_forge.core.findings import Cure, Finding, info, listed, warning
from dflash_forge.drafters.registry import FIELDS
from dflash_forge.engines.effective import NoValue
from dflash_forge.engines.engine import all_engines, engine_named
from dflash_forge.rules.case import Case
from dflash_forge.rules.rule import Outcomes, rule
from dflash_forge.rules.typed_config import VLLM_TAPS, TypedConfig

_SAME_VALUE = "the same value, where every engine looks"
_PORTABLE_PLACES = {
    "mask_token_id": f"{NESTED}.mask_token_id",
    "target_layer_ids": f"{NESTED}.target_layer_ids",
    "num_target_layers": "num_target_layers",
    "block_size": "block_size",
}
_WHO_TAKES_WHICH = {
    "block_size": "z-lab's loader, SGLang and llama.cpp take the nested one, speculators and "
    "SpecForge the other",
    "rope_theta": "transformers 5 takes the nested one, older code the other",
}

# fmt: off
# They say how the drafter was trained or saved, or repeat a field or a tensor.
_HARMLESS = {
    NOTE_KEY, "architectures", "model_type", "auto_map", "transformers_version",
    "speculators_config", "speculators_version", "quantization", "name_or_path",
    "attention_dropout", "initializer_range", "max_window_layers", "tie_word_embeddings",
    "use_cache", "pretraining_tp", "return_dict", "output_attentions", "output_hidden_states",
    "chunk_size_feed_forward", "is_encoder_decoder", "id2label", "label2id", "problem_type",
    "loss_decay_gamma", "num_anchors", "max_anchors", "target_num_hidden_layers",
    "backbone_rotary_base", "initial_context_length", "has_embed_tokens", "has_lm_head",
    "mask_token", "mrope_section", "mrope_interleaved",
}
_HARMLESS_VALUES = {"mlp_bias": False, "num_experts": 0, "attention_mode": "gqa", "logit_scale": 1,
                    "use_aux_hidden_state": True, "use_gemma_norm": False, "use_hc": False}
# The beginnings of GGUF keys that llama.cpp reads for layers that have no fields here.
_LLAMA_CPP_KEYS = tuple(f"dflash.{key}" for key in (
    "attention.scale", "attention.rope_pattern", "attention.kv_lora_rank", "attention.q_lora_rank",
    "attention.key_length_mla", "attention.value_length_mla", "attention.output_",
    "attention.compress_ratios", "rope.scaling.yarn_log_multiplier", "expert_", "swiglu_clamp_",
    "hyper_connection.",
))
# fmt: on


class KeyUse(NamedTuple):
    engine: str
    does: str  # continues a sentence that starts with the engine's name
    reshapes: bool = False  # the tensors are not those of DFlash


def _each(engine: str, does: str, *paths: str, reshapes: bool = False) -> dict[str, KeyUse]:
    return dict.fromkeys(paths, KeyUse(engine, does, reshapes))


def _nested(*keys: str) -> tuple[str, ...]:
    return tuple(f"{NESTED}.{key}" for key in keys)


# From qwen3_dflash.py, eagle3_utils.py and spec_decode/utils.py in vLLM 0.35.0, and from
# models/dflash.py and dflash_utils.py in SGLang 1.0.1.
# fmt: off
KEY_USES = {
    **_each("vllm", "multiplies the draft logits by it", "logit_scale"),
    **_each("vllm", "leaves out fc and the taps if it is false",
            "use_aux_hidden_state", *_nested("use_aux_hidden_state")),
    **_each("vllm", "takes it for more keys of dflash_config", "eagle_config"),
    **_each("vllm", "takes it for the taps plus one, if no other key names them",
            *_nested("layer_ids")),
    **_each("vllm", "prefers it to a target_layer_ids at the top level", "dspark_target_layer_ids"),
    **_each("vllm", "takes it for the mask, if no other key names one",
            "dspark_noise_token_id", "pard_token", "ptd_token_id"),
    **_each("vllm", "leaves RoPE out of some layers of a DFlash 2 drafter by it", "no_rope_layers"),
    **_each("sglang", "adds one to the weight of every norm", "use_gemma_norm"),
    **_each("sglang", "shapes the swigluoai activation with it", "swiglu_alpha", "swiglu_limit"),
    **_each("sglang", "builds latent attention (MLA) from it",
            *_nested("attention_mode", "attention_modes"), "q_lora_rank", "kv_lora_rank",
            "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "rope_interleave", reshapes=True),
    **_each("sglang", "builds layers with hyper-connections from it",
            *_nested("use_hc", "hc_count", "hc_lowrank", "hc_per_branch_norm", "use_final_hc_mixer",
                     "use_attn_output_gate", "zero_centered_gamma", "clip_attn_output",
                     "clip_mlp_output"), reshapes=True),
    **_each("sglang", "adds a residual from an MTP head to DFlash 2",
            *_nested("mtp_t1_residual", "mtp_t1_residual_type", "mtp_t1_residual_rank",
                     "mtp_t1_residual_eps", "mtp_t1_residual_norm_zero_centered_gamma")),
}
# fmt: on


def meaningful_keys(stated: StatedConfig) -> dict[str, Any]:
    """By dotted path, the keys that no field explains and that are not known to be harmless."""
    extras = dict(stated.extras)
    prefixes = {LAYERS: "", NESTED: f"{NESTED}.", "rope_parameters": "rope_parameters.", "gguf": ""}
    for section, prefix in prefixes.items():
        if isinstance(extras.get(section), dict):
            extras |= {prefix + key: value for key, value in extras.pop(section).items()}
    scaling = stated.rope_scaling or {}
    extras |= {f"rope_scaling.{key}": scaling[key] for key in scaling if key not in ROPE_PARAMETERS}
    neutral = _HARMLESS_VALUES | {
        "v_head_dim": stated.head_dim,
        "dflash_query_causal": stated.is_causal,
        "projector_type": stated.variant_keys.projector_type,
    }
    return {
        path: value
        for path, value in extras.items()
        if (key := path.rpartition(".")[2]) not in _HARMLESS
        and not key.startswith("_")
        and value not in (None, neutral.get(key))
    }


@rule("block-size")
def block_size(config: TypedConfig) -> Outcomes:
    """The config states its block_size."""
    if config.omits("block_size"):
        yield warning(
            "block-size-missing",
            "block_size is missing, so it silently becomes 16, or 8 in speculators.",
            "Set block_size to the value from training.",
        )


@rule("key-places")
def key_places(case: Case, config: TypedConfig) -> Outcomes:
    """The taps, mask, depth, block size and a head's keys are where the engines look."""
    if config.layout != "z-lab" or not config.is_fully_known:
        return
    for name, place in _PORTABLE_PLACES.items():
        found = list(config.places_of(name))
        if found and place not in found and (missing := _engines_missing(name, case, config)):
            message = f"{found[0]} is set, but only {place} is read by {', '.join(missing)}."
            cure = Cure(_SAME_VALUE, {place: config.get(found[0])})
            yield warning("config-key-misplaced", message, f"Also set {place}.", cure)
    # SpecForge keeps a head's keys in dflash_config, where no server builds a head from.
    stated = config.stated
    own = [field.name for field in stated.variant_keys.fields if field.also_written]
    own += ["sample_from_anchor"] if own and stated.sample_from_anchor is False else []
    values = {n: stated.get(n) for n in own if config.get(n) is None and stated.get(n) is not None}
    if values and case.engine_name in (None, "vllm", "sglang"):
        yield warning(
            "config-key-misplaced",
            f"{', '.join(values)}: only in dflash_config, but vLLM and SGLang read these at the "
            "top level.",
            "Also set them there.",
            Cure("the same value, where servers look", values),
        )


def _engines_missing(name: str, case: Case, config: TypedConfig) -> list[str]:
    """The named engine, or else those that run this variant, if it ends up without the value."""
    titles, stated = [], config.stated
    for engine in [case.release.engine] if case.release else all_engines():
        values = engine.read(config.keys, None).values
        own = (stated.variant_keys.family, NoValue.UNUSED)
        if name in values and (case.release or values["variant"].value in own):
            value = values[name].value
            if value is not NoValue.UNUSED and not same(value, config.values[name]):
                titles.append(engine.title)
    return titles


@rule("key-conflicts")
def key_conflicts(config: TypedConfig) -> Outcomes:
    """A field that is in two places has one value."""
    for name in FIELDS:
        given = config.rope_places(name) if name == "rope_theta" else config.places_of(name)
        if name == "target_layer_ids" and (ids := config.get(VLLM_TAPS)):
            given[f"{VLLM_TAPS}, less one,"] = [layer - 1 for layer in ids]
        values = list(given.values())
        if name != "dtype" and any(value != values[0] for value in values):
            said = " but ".join(f"{path} is {value}" for path, value in given.items())
            who = _WHO_TAKES_WHICH.get(name, "engines do not all take the same one")
            fix = "Give both places the value from training."
            yield warning("config-conflict", f"{said}; {who}.", fix)


@rule("engine-specific-keys")
def engine_specific_keys(case: Case, config: TypedConfig) -> Outcomes:
    """No key changes the drafter in one engine only."""
    groups: dict[KeyUse, list[str]] = defaultdict(list)
    for path, value in _unexplained(config).items():
        if path in KEY_USES:
            groups[KEY_USES[path]].append(f"{path} is {json.dumps(value)[:60]}")
    for use, said in groups.items():
        title, is_read = engine_named(use.engine).title, case.engine_name == use.engine
        others = case.release.engine.title if case.release and not is_read else "other engines"
        yield Finding(
            "config-key-engine-specific",
            "info" if is_read else "warning",
            f"{listed(said)}. {title} {use.does}; {others} and `dflash-forge smoke` ignore it.",
            f"If the drafter was trained with it, serve with {title}. If not, remove it.",
        )


@rule("unread-keys")
def unread_keys(config: TypedConfig) -> Outcomes:
    """Some engine reads each key. A vendor's own class may read any, so there they are listed."""
    variant = config.variant
    unknown = [path for path in _unexplained(config) if path not in KEY_USES]
    unknown = [path for path in unknown if not path.startswith(_LLAMA_CPP_KEYS)]
    if not config.is_fully_known:
        own = [path for path in meaningful_keys(config.stated) if path not in KEY_USES]
        classes = " ".join(config.get("architectures") or ())[:80]
        rest = f"its own layers and these keys: {listed(own, 8)}" if own else "its own layers"
        kind = f"a drafter of the kind {config.stated.variant}"
        yield info(
            "variant-partly-checked",
            f"This is {variant.title if variant.is_dflash else kind} ({classes}). What it shares "
            f"with DFlash was checked; unchecked are {rest}.",
        )
        unknown = unknown if variant.own_keys and config.get("model_type") == "qwen3" else []
    if unknown and config.layout == "gguf":
        yield warning(
            "config-key-unread",
            f"{listed(unknown, 8)}: not among the keys that llama.cpp is known to read in a "
            "drafter. A fork may choose its layers by such a key, which upstream would ignore.",
            "Keep the file as it is, and serve it with the build that its publisher names.",
        )
    elif unknown:
        yield warning(
            "config-key-unread",
            f"{listed(unknown, 8)}: not among the keys that the engines' DFlash loaders are known "
            "to read. What such a key meant in training is lost without an error.",
            " ".join([*_suggestions(unknown), "Remove a key that only describes the training."]),
        )


def _unexplained(config: TypedConfig) -> dict[str, object]:
    own, keys = config.stated.variant_keys.own_keys, meaningful_keys(config.stated).items()
    return {path: value for path, value in keys if not path.rpartition(".")[2].startswith(own)}


def _suggestions(paths: Sequence[str]) -> list[str]:
    places = {p.rpartition(".")[2]: f.written[0] for f in FIELDS.values() for p in f.read}
    return [
        f"Is {path} meant to be {places[close[0]]}?"
        for path in paths[:4]
        if (close := get_close_matches(path.rpartition(".")[2][:80], places, n=1, cutoff=0.7))
    ]
