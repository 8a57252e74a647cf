"""SGLang: how it reads a config and a launch line, and the conditions of its faults."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from dflash_forge.config.dialects import LAYERS, TAPS
from dflash_forge.config.model import SLIDING
from dflash_forge.engines import hf_config
from dflash_forge.engines.effective import EffectiveConfig, NoValue
from dflash_forge.engines.launch.syntax import Speculation, Switch, refused, whole_number
from dflash_forge.engines.setup import Flags, Setup, as_arguments, scaled_positions

_MODEL = "srt/models/dflash.py"
_PARSER = "srt/speculative/dflash_utils.py"
# Targets that capture the input of each layer, and nothing after the last.
_BEFORE_EACH_LAYER = r"llama|qwen3|qwen3_moe|qwen3_next|qwen3_5.*"
_ALGORITHM = "--speculative-algorithm"
_DRAFTER = "--speculative-draft-model-path"
_COUNT = "--speculative-num-draft-tokens"
_BLOCK = "--speculative-dflash-block-size"
_OF_ONE_DRAFTER = re.compile(
    "--speculative-(num-steps|eagle-topk|token-map|adaptive.*|(ngram|dspark|dfly|domino)-.*"
    "|draft-model-(revision|quantization)|draft-load-format)|--enable-multi-layer-eagle"
)


def read(effective: EffectiveConfig) -> None:
    effective.source = _MODEL
    if effective.has(LAYERS) and effective.architectures == ["DSparkDraftModel"]:
        with effective.flattened():
            _read_flat(effective)
            _check_translation(effective)
    elif effective.refuses_speculators_layout():
        return
    elif effective.is_vendors_dspark():
        effective.stop_without_class()
    else:
        _read_flat(effective)


def _read_flat(effective: EffectiveConfig) -> None:
    variant = effective.require_architecture()
    if effective.get("dflash_config.projector_type") == "domino":
        fix = 'Set architectures to ["DFlashDraftModel"]; projector_type then adds the head.'
        effective.stops[:] = [replace(stop, fix=fix) for stop in effective.stops]
        variant = effective.revise("variant", "domino")
    elif variant == "domino":  # the class name alone builds no head
        variant = effective.revise("variant", "dflash")
    hf_config.load_in_server(effective, "srt/hf_transformers/common.py")

    effective.take_fields("parser")
    if variant == "dflash2":
        effective.take_fields("dflash2")
        effective.require_dflash2_keys("dflash_config.")
    elif variant == "domino":
        _read_domino(effective)
    elif variant == "dspark":
        _read_dspark(effective)
    _read_taps(effective)
    _read_mask(effective)
    _read_attention(effective)
    effective.take_fields("model")
    effective.set("has_embed_tokens", _is_nemotron_35(effective))


def _check_translation(effective: EffectiveConfig) -> None:
    """What it demands of a DSpark drafter in the speculators layout."""
    effective.source = "srt/configs/speculators.py"
    for key in ("block_size", "mask_token_id", TAPS):
        if effective.get(key) is None:
            effective.stop("config-key-missing", f"needs {key}", f"Add {key}.")
    for name, usual, what in (
        ("model_type", "qwen3", "layers other than Qwen3's"),
        ("draft_vocab_size", effective.get("vocab_size"), "a reduced draft vocabulary"),
        ("target_hidden_size", effective.get("hidden_size"), "a target of another width"),
    ):
        if effective.get(name) not in (None, usual):
            message = f"refuses {what} in the speculators layout"
            effective.stop("engine-cannot-express", message, "Serve the drafter with vLLM.")


def _read_domino(effective: EffectiveConfig) -> None:
    anchor = effective.take("sample_from_anchor", "dflash_config.shift_label", "shift_label")
    has_gru = effective.get("dflash_config.conditional_head", "gru") == "gru"
    needed = {"shift_label": anchor}
    for name in ("pure_draft_prefix_len", "emb_dim", *(["gru_hidden_dim"] if has_gru else [])):
        needed[name] = effective.take_nested_first(name)
    for name in (name for name, value in needed.items() if value is None):
        effective.stop(
            "config-key-missing",
            f"needs dflash_config.{name} for a Domino drafter",
            f"Add {name} to dflash_config, with the value from training.",
        )
    if has_gru and needed["pure_draft_prefix_len"] not in (None, 1):
        effective.stop(
            "engine-cannot-express",
            "runs Domino's GRU only with a pure_draft_prefix_len of 1",
            "Set it to 1, and measure what that costs with `dflash-forge smoke`.",
        )
    if effective.get("emb_dim") not in (None, needed["emb_dim"]):
        message = "refuses two different values of emb_dim"
        effective.stop("config-conflict", message, "Keep one of them.")


def _read_dspark(effective: EffectiveConfig) -> None:
    effective.take_fields("dspark")
    rank = effective.value("markov_rank")
    if 0 in (rank, effective.get("dflash_config.markov_rank")):
        message = "refuses a DSpark drafter whose markov_rank is 0"
        effective.stop("drafts-from-anchor", message, "Use another engine.")
    elif rank is None:
        effective.stop_without("markov_rank")
    if effective.value("markov_head_type") == "rnn_hidden":
        message = "has the rnn_hidden head only in a vendor's class"
        fix = "Use the class name that came with the drafter."
        effective.stop("engine-cannot-express", message, fix)
    effective.take_fields("dspark_parser")
    is_typed = effective.has("markov_head_type") or effective.has("dflash_config.markov_head_type")
    if rank and not is_typed:
        effective.stop_without("markov_head_type")


def _read_taps(effective: EffectiveConfig) -> None:
    target = effective.target
    depth = effective.take_nested_first("num_target_layers", NoValue.UNUSED)
    effective.take_nested_first("target_layer_ids")
    if effective.has(LAYERS):
        effective.take_speculators_taps()
        effective.require_increasing_taps()
    if (taps := effective.value("target_layer_ids")) is None:
        spaced = effective.spaced_taps(target.num_hidden_layers if target else None)
        effective.set("target_layer_ids", spaced or NoValue.ELSEWHERE, note="evenly spaced")
        return
    effective.require_taps_in_target(lowest=0)
    if isinstance(depth, int) and all(s.code != "tap-out-of-range" for s in effective.stops):
        if depth == len(taps) and depth <= max(taps):
            effective.stop(
                "num-target-layers-is-tap-count",
                f"checks the taps against num_target_layers, which is {depth}",
                "Set num_target_layers to the target's number of layers.",
            )
        else:
            effective.require_taps_below(depth)
    marks_inputs = target and re.fullmatch(_BEFORE_EACH_LAYER, target.model_type or "")
    if target and marks_inputs and target.num_hidden_layers - 1 in taps:
        effective.source = "srt/models/qwen3_5.py, qwen2.py and llama.py"
        effective.stop(
            "tap-last-layer",
            "marks the layer after each tap, and this target has none after its last",
            "Use another engine if the drafter was really trained on that layer.",
        )
    effective.source = "srt/models/qwen2.py"
    effective.capture_in_layer_order()


def _read_mask(effective: EffectiveConfig) -> None:
    effective.source = "srt/speculative/dflash_worker_v2.py"
    mask = effective.take_nested_first("mask_token_id")
    if mask is None:
        token = effective.get("dflash_config.mask_token") or effective.get("mask_token")
        note = f"the id of {token or '<|MASK|>'}, which is added to the tokenizer if unknown"
        effective.set("mask_token_id", NoValue.ELSEWHERE, note=note)
    else:
        message = f"refuses mask id {mask}, which is outside the target's vocabulary"
        effective.require_mask_in_target(message)


def _read_attention(effective: EffectiveConfig) -> None:
    effective.source = _MODEL
    if effective.value("layer_types") != effective.plain_layer_types:
        message = "knows only full_attention and sliding_attention layers"
        effective.stop("layer-types-foreign", message, "Use those two types.")
    if (activation := effective.value("hidden_act")) not in ("silu", "swigluoai", None):
        fix = "Use another engine if the drafter was really trained with it."
        effective.stop("hidden-act-unusual", f"has no {activation} activation for drafters", fix)
    is_muse = effective.get("model_type") == hf_config.MUSE  # its config class says false
    effective.use_causality("is_causal", default=False if is_muse else None)
    effective.source = _PARSER
    use_swa = effective.get("dflash_config.use_swa")
    is_nested = use_swa and "DFlashDraftModel" in effective.architectures
    if (is_nested or _is_nemotron_35(effective)) and effective.value("sliding_window") is None:
        effective.take("sliding_window", "dflash_config.swa_window_size")
    effective.require_window()


def _is_nemotron_35(effective: EffectiveConfig) -> bool:
    """The only drafters whose own embedding it reads, known by a set of keys."""
    get, taps = effective.get, effective.value("target_layer_ids") or ()
    return bool(
        {"DFlashDraftModel", "Qwen3DSparkModel"}.intersection(effective.architectures)
        and get("has_embed_tokens")
        and not get("has_lm_head")
        and get("quantization_config.quant_algo") == "W4A16_NVFP4"
        and get("eagle_aux_hidden_state_layer_ids") == [tap + 1 for tap in taps]
        and get("dflash_config.sample_from_anchor", get("sample_from_anchor")) is False
    )


def _layers(setup: Setup) -> list[tuple[str, bool]]:
    return list(zip(setup.value("layer_types"), setup.value("is_causal"), strict=False))


def has_layer(setup: Setup, kind: str, causal: bool) -> bool:
    return (kind, causal) in _layers(setup)


def full_layers_not_causal(setup: Setup) -> list[bool]:
    return [kind == SLIDING and causal for kind, causal in _layers(setup)]


def sliding_layers_causal(setup: Setup) -> list[bool]:
    return [kind == SLIDING or causal for kind, causal in _layers(setup)]


def builds_quantized_fc(setup: Setup) -> bool:
    """Nemotron 3.5's drafter, LiLiCorr, and a quantized drafter with its own head."""
    own_head = setup.value("has_own_lm_head") and setup.config("quantization_config")
    is_lilicorr = "LiLiCorrDraftModel" in setup.effective.architectures
    return bool(setup.value("has_embed_tokens") or own_head or is_lilicorr)


def projection_left_unquantized(setup: Setup) -> str:
    """Its layers have bare names such as o_proj, which an exclusion by path never matches."""
    if not any(name.endswith("_proj") for name in setup.quantized):
        return ""
    names = re.findall(r"'([^']*)'", str(setup.config("quantization_config")))
    if any("proj" in each and not re.search("layers|attn|mlp|projection", each) for each in names):
        return ""  # this exclusion may match a bare name
    layers = (name.rpartition(".")[0] for name in setup.tensors)
    plain = [name for name in layers if name.endswith("_proj") and name not in setup.quantized]
    return f"{plain[0]} is not quantized" if plain else ""


def borrowed_head(setup: Setup) -> str | None:
    """How the target's head is quantized, if the drafter uses it."""
    is_borrowed = not setup.value("has_own_lm_head")
    return setup.target.quantized_head if setup.target and is_borrowed else None


def misfit_markov_head(setup: Setup) -> str:
    shown = setup.shapes.get("markov_head_type")
    built = setup.value("markov_head_type")
    return f"it builds {built}, and they are {shown}" if shown and built and shown != built else ""


def drafter_context(setup: Setup) -> int | None:
    return scaled_positions(setup.value("max_position_embeddings"), setup.value("rope_scaling"))


def context_past_drafters(setup: Setup) -> str:
    served = setup.context_past(positions := drafter_context(setup), "--context-length")
    return f"its max_position_embeddings gives {positions:,} against {served:,}" if served else ""


def speculation(flags: Flags) -> Speculation:
    """As srt/server_args.py and srt/arg_groups/ read the line."""
    method, block = flags.get(_ALGORITHM), whole_number(flags.get(_BLOCK) or flags.get(_COUNT))
    is_dflash = (method or "").upper() in ("DFLASH", "DSPARK")
    counts = {whole_number(flags.get(name)) for name in (_COUNT, _BLOCK)} - {None}
    conflict = refused(f"SGLang refuses different values of {_COUNT} and {_BLOCK}.", "Keep one.")
    return Speculation(
        method=method,
        is_dflash=is_dflash,
        drafter=flags.get(_DRAFTER),
        drafter_revision=flags.get("--speculative-draft-model-revision"),
        drafts=None if block is None else block - 1,
        faults=(conflict,) if is_dflash and len(counts) > 1 else (),
    )


def switch(flags: Flags, drafter: str, drafts: int) -> Switch:
    counts = [name for name in (_COUNT, _BLOCK) if name in flags] or [_COUNT]
    return Switch(
        {_ALGORITHM: "DFLASH", _DRAFTER: drafter, **dict.fromkeys(counts, str(drafts + 1))},
        dropped=tuple(name for name in flags if _OF_ONE_DRAFTER.fullmatch(name)),
    )


def flag_among(setup: Setup, flags: Mapping[str, str]) -> str:
    """Those that the line has with a value like the pattern; an empty pattern takes any."""
    given = setup.launch.flags if setup.launch else {}
    found = {
        name: given[name]
        for name, pattern in flags.items()
        if name in given and (not pattern or re.fullmatch(pattern, given[name] or ""))
    }
    return " ".join(as_arguments(found))


def has_dp_attention(setup: Setup) -> bool:
    replicas = setup.number("--dp-size") or 1
    is_enabled = setup.has_flag("--enable-dp-attention") and replicas > 1
    return is_enabled or (setup.number("--attn-dp-size") or 1) > 1


def may_be_split(setup: Setup) -> bool:
    return setup.launch is None or setup.tensor_parallel > 1


def inherited_quantization(setup: Setup) -> str:
    method = (setup.flag("--quantization") or "unquant").lower()
    is_named = setup.has_flag("--speculative-draft-model-quantization")
    return "" if is_named or setup.stated.quantization_config or method == "unquant" else method


def served_block(setup: Setup) -> int:
    return (setup.drafts or 0) + 1


def window_is_under_block(setup: Setup) -> bool:
    return 0 < (setup.number("--speculative-draft-window-size") or 0) < served_block(setup)


def own_algorithm(setup: Setup) -> str:
    return setup.own_method.upper()


def other_algorithm(setup: Setup) -> str:
    stated = (setup.flag(_ALGORITHM) or "").upper()
    is_wrong = {stated, own_algorithm(setup)} == {"DFLASH", "DSPARK"}
    return f"the line says {stated}" if is_wrong else ""


def asks_for_other_count(setup: Setup) -> bool:
    drafts = setup.launch.drafts if setup.launch else None
    expected = setup.number("--speculative-dspark-block-size") or setup.stated.block_size
    return None not in (drafts, expected) and drafts != expected
