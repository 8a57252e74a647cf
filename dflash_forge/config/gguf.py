"""The dialect of a llama.cpp drafter: GGUF metadata."""

from __future__ import annotations

import json
import re
from typing import Any

from dflash_forge.checkpoint.gguf import FORK_ARCHITECTURE, is_fork_layout
from dflash_forge.config.model import FULL, SLIDING, FieldTable, StatedConfig
from dflash_forge.config.provenance import NOTE_KEY
from dflash_forge.core import limits
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.jsontext import parse_json

ARCHITECTURE = "dflash"
_NOTE = f"{NOTE_KEY}.note"

_TYPES = {"integer": int, "number": float, "boolean": bool, "string": str}
# The keys and types of the entries of `rope_scaling`, after "dflash.rope.scaling.".
SCALING_KEYS: dict[str, tuple[str, type]] = {
    "rope_type": ("type", str),
    "factor": ("factor", float),
    "original_max_position_embeddings": ("original_context_length", int),
    "truncate": ("yarn_truncate", bool),
    "extrapolation_factor": ("yarn_ext_factor", float),
    "attention_factor": ("yarn_attn_factor", float),
    "beta_fast": ("yarn_beta_fast", float),
    "beta_slow": ("yarn_beta_slow", float),
}
# Keys that repeat another key, a tensor or a fact about the target.
_DERIVED_KEYS = (
    *("attention.value_length", "rope.dimension_sections", "has_confidence_head"),
    *("n_target_features", "n_target_layers"),
)
_TYPE_NAMES = {int: "whole number", float: "number", bool: "true or false value", str: "string"}


def _plain_keys(table: FieldTable) -> dict[str, tuple[str, type]]:
    """The key and type of each field that GGUF holds unchanged."""
    fields = table.fields.items()
    return {name: (f.gguf, _TYPES[f.kind.schema["type"]]) for name, f in fields if f.gguf}


def read_gguf_config(metadata: dict[str, Any], origin: str, table: FieldTable) -> StatedConfig:
    """What a GGUF drafter says. Unknown "dflash." keys are kept under `extras["gguf"]`."""
    architecture = metadata.get("general.architecture")
    if is_fork_layout(metadata):
        metadata = _as_upstream(metadata, origin)
    elif architecture != ARCHITECTURE:
        fix = "If it is the target, name the drafter's file, which llama-server takes with -md."
        if re.search("dflash|dspark", str(architecture), re.IGNORECASE):
            fix = "That name is a fork's. Use that fork, or export the safetensors for llama.cpp."
        raise ForgeError(
            "gguf-not-dflash",
            f"{origin} has the GGUF architecture {architecture!r}. A drafter's keys are read "
            f"only under {ARCHITECTURE} and {FORK_ARCHITECTURE}, so nothing in it was checked.",
            fix,
        )
    keys = _Keys(metadata, origin)
    stated = {name: keys.take(key, kind) for name, (key, kind) in _plain_keys(table).items()}
    for role in ("mask", "bos", "eos"):
        stated[f"{role}_token_id"] = keys.take(f"{role}_token_id", int, prefix="tokenizer.ggml")
    if (layers := keys.take_list("target_layers", int)) is not None:
        stated["target_layer_ids"] = tuple(layer - 1 for layer in layers)
    rotated = keys.take("rope.dimension_count", int)
    if rotated and stated["head_dim"] and rotated != stated["head_dim"]:
        stated["partial_rotary_factor"] = rotated / stated["head_dim"]
    stated["layer_types"] = _layer_types(keys, stated)
    if stated["is_causal"] is None and SLIDING in (stated["layer_types"] or ()):
        stated["is_causal"] = False  # here, unlike in a config.json, silence means no layer is
    marked = (each for each in table.variants if stated.get(each.marked_by or "") is not None)
    return table.stated(
        next(marked, table.keys_of(None)).name,
        vocab_size=_vocab_size(keys),
        rope_scaling=_rope_scaling(keys),
        extras={**_note(metadata, origin), **keys.unread()},
        **stated,
    )


def write_gguf_config(config: StatedConfig) -> dict[str, Any]:
    """The metadata for every field that has a key. Python's type decides the GGUF type."""
    values = {
        key: kind(value)
        for name, (key, kind) in _plain_keys(config.table).items()
        if (value := config.get(name)) is not None
    }
    if config.variant_keys.marked_by != "sample_from_anchor":  # the key would name another variant
        values.pop("sample_from_anchor", None)
    values["attention.value_length"] = config.head_dim
    values["target_layers"] = [layer + 1 for layer in config.target_layer_ids or ()] or None
    if config.slides:
        pattern = [kind == SLIDING for kind in config.layer_types or ()]
        values["attention.sliding_window_pattern"] = pattern
    else:
        values.pop("attention.sliding_window", None)
    if config.partial_rotary_factor and config.head_dim:
        values["rope.dimension_count"] = int(config.head_dim * config.partial_rotary_factor)
    for name, (key, kind) in SCALING_KEYS.items():
        if (value := (config.rope_scaling or {}).get(name)) is not None:
            values[f"rope.scaling.{key}"] = kind(value)
    metadata = {f"{ARCHITECTURE}.{key}": value for key, value in values.items()}
    metadata["tokenizer.ggml.mask_token_id"] = config.mask_token_id
    if NOTE_KEY in config.extras:
        metadata[_NOTE] = json.dumps(config.extras[NOTE_KEY])
    return {key: value for key, value in metadata.items() if value is not None}


class _Keys:
    """Metadata that hands out each key once, with its type checked."""

    def __init__(self, metadata: dict[str, Any], origin: str) -> None:
        self.left, self.origin = dict(metadata), origin

    def take(self, key: str, kind: type, *, prefix: str = ARCHITECTURE) -> Any:
        value = self.left.pop(f"{prefix}.{key}", None)
        if value is None or type(value) is kind:
            return value
        if kind is float and type(value) is int:
            return float(value)
        raise self._invalid(f"{prefix}.{key}", f"a {_TYPE_NAMES[kind]}")

    def take_list(self, key: str, kind: type) -> list[Any] | None:
        value = self.left.pop(f"{ARCHITECTURE}.{key}", None)
        if value is None or (type(value) is list and all(type(item) is kind for item in value)):
            return value
        raise self._invalid(f"{ARCHITECTURE}.{key}", f"a short list of {_TYPE_NAMES[kind]}s")

    def unread(self) -> dict[str, Any]:
        derived = {f"{ARCHITECTURE}.{key}" for key in _DERIVED_KEYS}
        unknown = {
            key: value
            for key, value in self.left.items()
            if key.startswith(f"{ARCHITECTURE}.") and key not in derived
        }
        return {"gguf": unknown} if unknown else {}

    def _invalid(self, key: str, expected: str) -> ForgeError:
        return ForgeError(
            "config-value-invalid",
            f"{key} in {self.origin} is not {expected}.",
            "Export the drafter again from its safetensors checkpoint.",
        )


def _as_upstream(metadata: dict[str, Any], origin: str) -> dict[str, Any]:
    """The forks keep the mask id beside the other keys, and number taps as z-lab does."""
    prefix = f"{metadata['general.architecture']}."
    renamed = dict(metadata)
    for key, value in metadata.items():
        if key.startswith(prefix):
            name = key.removeprefix(prefix).removeprefix(f"{ARCHITECTURE}.")
            renamed[f"{ARCHITECTURE}.{name}"] = value
    keys = _Keys(renamed, origin)
    if (taps := keys.take_list("target_layer_ids", int)) is not None:
        keys.left[f"{ARCHITECTURE}.target_layers"] = [tap + 1 for tap in taps]
    if (mask := keys.take("mask_token_id", int)) is not None:
        keys.left["tokenizer.ggml.mask_token_id"] = mask
    return keys.left


def _note(metadata: dict[str, Any], origin: str) -> dict[str, Any]:
    """The target and the assumed fields, as a config.json would record them."""
    if _NOTE not in metadata:
        return {}
    return {NOTE_KEY: parse_json(str(metadata[_NOTE]), f"{_NOTE} in {origin}").value}


def _layer_types(keys: _Keys, stated: dict[str, Any]) -> tuple[str, ...] | None:
    pattern = keys.take_list("attention.sliding_window_pattern", bool)
    if stated["sliding_window"]:
        return None if pattern is None else tuple(SLIDING if on else FULL for on in pattern)
    depth = stated["num_hidden_layers"] or 0
    return (FULL,) * depth if 0 < depth <= limits.DRAFTER_LAYERS else None


def _vocab_size(keys: _Keys) -> int | None:
    stated: int | None = keys.take("vocab_size", int)
    match keys.left.get("tokenizer.ggml.tokens"):
        case {"length": int(length)}:
            return length
        case list(tokens):
            return len(tokens)
    return stated


def _rope_scaling(keys: _Keys) -> dict[str, Any] | None:
    values = {
        name: keys.take(f"rope.scaling.{key}", kind) for name, (key, kind) in SCALING_KEYS.items()
    }
    if values["rope_type"] is None and values["factor"]:
        values["rope_type"] = "linear"  # llama.cpp's reading of a bare factor
    if values["rope_type"] in (None, "none"):
        return None
    return {name: value for name, value in values.items() if value is not None}
