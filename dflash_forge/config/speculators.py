"""The layout of the speculators library. It numbers each tap one higher than z-lab does."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from dflash_forge.config.field import NESTED, VariantKeys
from dflash_forge.config.model import FieldTable, StatedConfig
from dflash_forge.config.provenance import UNNAMED_TARGET
from dflash_forge.config.values import FLAG, IDS, OBJECT, TEXT
from dflash_forge.config.zlab import read_zlab, write_zlab

LAYERS = "transformer_layer_config"
TAPS = "aux_hidden_state_layer_ids"
NON_CAUSAL = "sliding_window_non_causal"


def _layer_keys(table: FieldTable) -> list[str]:
    """What lives under LAYERS; every other field is at the top level."""
    names = [name for name, field in table.fields.items() if field.in_layer_config]
    return [*names, "use_sliding_window", "model_type", "rope_parameters"]


def _auto_map(keys: VariantKeys) -> dict[str, str] | None:
    return {"": f"config.{keys.speculators_class}"} if keys.speculators_class else None


def read_speculators(config: dict[str, Any], origin: str, table: FieldTable) -> StatedConfig:
    top = deepcopy(config)
    layers = OBJECT.read(top.pop(LAYERS, None) or {}, LAYERS, origin)
    variant = TEXT.read(
        top.pop("speculators_model_type", None) or "dflash", "speculators_model_type", origin
    )
    taps, non_causal = top.pop(TAPS, None), top.pop(NON_CAUSAL, None)
    keys = table.keys_of(variant)
    if top.get("auto_map") in [_auto_map(each) for each in table.variants if _auto_map(each)]:
        del top["auto_map"]
    known = {key: layers.pop(key) for key in (*_layer_keys(table), *table.fields) if key in layers}
    spec = read_zlab(
        {**known, **top, "architectures": [table.keys_of(None).architecture]}, origin, table
    )

    if non_causal is None:
        non_causal = keys.speculators_non_causal
    # Full layers are bidirectional either way, so the key matters only where a layer slides.
    bidirectional = FLAG.read(non_causal, NON_CAUSAL, origin) and (
        spec.slides or keys.speculators_non_causal
    )
    extras = {**spec.extras, **({LAYERS: layers} if layers else {})}
    named = {"architectures": top["architectures"]} if "architectures" in top else {}
    if not keys.architecture or keys.is_vendors(named):
        extras |= named
    return spec.replace(
        variant=variant,
        target_layer_ids=(
            spec.target_layer_ids
            if taps is None
            else tuple(tap - 1 for tap in IDS.read(taps, TAPS, origin))
        ),
        is_causal=False if bidirectional else spec.is_causal,
        extras=extras,
    )


def write_speculators(
    spec: StatedConfig, target_name: str, target_architectures: Sequence[str] = ()
) -> dict[str, Any]:
    """This layout cannot make a full-attention layer causal; the caller checks for that."""
    top = write_zlab(spec.replace(target_layer_ids=None, is_causal=None))
    nested = top.pop(NESTED)
    top.update({key: nested.pop(key) for key in spec.table.fields if key in nested})
    layers = {key: top.pop(key) for key in _layer_keys(spec.table) if key in top}
    variant = spec.variant_keys.name
    drafts = spec.block_size and spec.drafts_per_step
    proposal = {
        "proposal_type": "greedy",
        "speculative_tokens": drafts,
        "verifier_accept_k": 1,
        "accept_tolerance": 0.0,
    }
    if spec.variant_keys.speculators_architecture and "architectures" not in spec.extras:
        top["architectures"] = [spec.variant_keys.speculators_architecture]
        del nested["projector_type"]
    if auto_map := _auto_map(spec.variant_keys):
        top["auto_map"] = auto_map
    if "speculators_version" in spec.extras:
        top["speculators_version"] = spec.extras["speculators_version"]
    return {
        **top,
        **({NESTED: nested} if nested else {}),
        "speculators_model_type": variant,
        "draft_vocab_size": spec.draft_vocab_size or spec.vocab_size,
        TAPS: spec.target_layer_ids and [tap + 1 for tap in spec.target_layer_ids],
        # vLLM reads false as "every layer is causal", so true is written wherever it holds.
        NON_CAUSAL: spec.is_causal is False or not spec.slides,
        LAYERS: {**deepcopy(spec.extras.get(LAYERS, {})), **layers},
        "speculators_config": {
            "algorithm": variant,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": target_name, "architectures": list(target_architectures)},
        },
    }


def verifier_name(config: dict[str, Any]) -> str | None:
    match config:
        case {"speculators_config": {"verifier": {"name_or_path": str(name)}}}:
            return None if name in ("", UNNAMED_TARGET) else name
    return None
