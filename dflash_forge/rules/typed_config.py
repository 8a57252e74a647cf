"""A config with every known key given its proper type, so that rules can run on a damaged one."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy, Geometry
from dflash_forge.config import kinds
from dflash_forge.config.dialects import (
    LAYERS,
    NON_CAUSAL,
    TAPS,
    dialect_of,
    read_stated,
    verifier_name,
    write_speculators,
)
from dflash_forge.config.fields import NESTED
from dflash_forge.config.model import StatedConfig, comparable, same
from dflash_forge.config.provenance import NOTE_KEY, UNNAMED_TARGET, note_if_readable
from dflash_forge.config.rope import SCALING_PARAMETERS, rope_faults
from dflash_forge.core.advice import RECOVERED_NAME
from dflash_forge.core.findings import REMOVE, Cure, Finding, ForgeError
from dflash_forge.core.typed_json import jsonable
from dflash_forge.drafters.drafter import ConfigFile
from dflash_forge.drafters.registry import FIELDS, TABLE, VARIANTS, variant_named
from dflash_forge.drafters.variant import Variant
from dflash_forge.engines import hf_config
from dflash_forge.engines.effective import EffectiveConfig, lookup

_ROPE_GROUPS = ("rope_parameters", "rope_scaling")
VLLM_TAPS = "eagle_aux_hidden_state_layer_ids"  # each is one more than its tap
_DSPARK_TAPS = "dspark_target_layer_ids"
# As vendors' DSpark classes name these fields, and so does a target that bundles its drafter.
_PREFIXED = {
    "target_layer_ids": _DSPARK_TAPS,
    "mask_token_id": "dspark_noise_token_id",
    "block_size": "dspark_block_size",
    "markov_rank": "dspark_markov_rank",
}

_ANY_NUMBER = replace(kinds.NUMBER, bound=None)
_IN_ROPE_GROUP = {
    "rope_type": kinds.TEXT,
    "type": kinds.TEXT,
    "rope_theta": kinds.THETA,
    "partial_rotary_factor": kinds.FRACTION,
    **SCALING_PARAMETERS,
    "mrope_section": kinds.IDS,
}
_ZLAB_PLACES: dict[str, kinds.Kind] = {
    **dict.fromkeys((NESTED, *_ROPE_GROUPS), kinds.OBJECT),
    **{place: key.kind for key in FIELDS.values() for place in key.read},
    **{f"{group}.{key}": kind for group in _ROPE_GROUPS for key, kind in _IN_ROPE_GROUP.items()},
    **{place: kinds.FLAG for variant in VARIANTS for place in variant.anchor_keys},
    "architectures": kinds.TEXTS,
    "model_type": kinds.TEXT,
    "use_sliding_window": kinds.FLAG,
    "max_window_layers": kinds.ID,
    "tie_word_embeddings": kinds.FLAG,
    "use_cache": kinds.FLAG,
    "attention_dropout": _ANY_NUMBER,
    "initializer_range": _ANY_NUMBER,
    VLLM_TAPS: kinds.IDS,
    _DSPARK_TAPS: kinds.IDS,
    **dict.fromkeys(("dspark_noise_token_id", "pard_token", "ptd_token_id"), kinds.ID),
    f"{NESTED}.use_swa": kinds.FLAG,
}
_PLACES = {
    **_ZLAB_PLACES,
    LAYERS: kinds.OBJECT,
    **{f"{LAYERS}.{place}": kind for place, kind in _ZLAB_PLACES.items()},
    "speculators_model_type": kinds.TEXT,
    TAPS: kinds.IDS,
    NON_CAUSAL: kinds.FLAG,
    f"{NOTE_KEY}.version": kinds.COUNT,
}
_ZERO_MEANS_OFF = ("sliding_window", "swa_window_size", "final_logit_softcapping")
_UNSET = {"num_target_layers": 0}  # as some trainers leave it
_DFLASH_MARKS = (NESTED, "target_layer_ids", "mask_token_id", "block_size")


class TypedConfig:
    """As much of a config as can be read."""

    def __init__(self, file: ConfigFile) -> None:
        self.file, self.origin, self.path = file, file.origin, file.path
        self.layout: str = "gguf" if file.from_gguf else dialect_of(file.raw)
        self.retyped: dict[str, Any] = {}  # by path, what a miswritten value means
        self.unusable: list[Finding] = []  # on values that were left out
        self.dropped: list[str] = []  # the last part of each one's path
        self.keys = self._typed()
        self.stated = self._read()
        self.taps = self.stated.target_layer_ids or ()
        self.note = note_if_readable(self.keys)

    def get(self, path: str) -> Any:
        return lookup(self.keys, path)

    def place(self, key: str) -> str:
        """The path of a key of the transformer, which the speculators layout nests."""
        return f"{LAYERS}.{key}" if self.layout == "speculators" else key

    def places_of(self, name: str) -> dict[str, Any]:
        """The value in each place where the z-lab layout may hold a field, the winner first."""
        return {path: value for path in FIELDS[name].read if (value := self.get(path)) is not None}

    def rope_places(self, key: str) -> dict[str, Any]:
        paths = map(self.place, (*(f"{group}.{key}" for group in _ROPE_GROUPS), key))
        return {path: value for path in paths if (value := self.get(path)) is not None}

    def omits(self, name: str) -> bool:
        """Whether a field is left out, as opposed to being there but unusable."""
        if name in _PREFIXED and self.get(_PREFIXED[name]) is not None and not self.is_fully_known:
            return False
        return self.stated.get(name) is None and name not in self.dropped

    def setting(self, values: Mapping[str, Any], reason: str = "") -> Cure:
        """Set each field wherever the file has it, or else in its usual place."""
        keys: dict[str, Any] = {}
        for name, value in values.items():
            keys |= self._keys_for(name, jsonable(value))
        if "sliding_window" in values:
            keys[self.place("use_sliding_window")] = values["sliding_window"] is not None
        if self.layout == "speculators" and values.keys() & {"layer_types", "is_causal"}:
            wanted = self.stated.replace(**values)
            keys[NON_CAUSAL] = write_speculators(wanted, UNNAMED_TARGET)[NON_CAUSAL]
        return Cure(reason, keys)

    def _keys_for(self, name: str, value: Any) -> dict[str, Any]:
        field, is_speculators = FIELDS[name], self.layout == "speculators"
        usual = [self.place(name) if field.in_layer_config else name]
        held = {} if is_speculators else self.places_of(name)
        held |= self.rope_places(name) if name in _IN_ROPE_GROUP else {}
        paths = list(held) or (usual if is_speculators else list(field.written))
        # A null window is none, and a missing one 4096. Other keys may not be null.
        if value is None and name != "sliding_window":
            value = REMOVE
        if name == "target_layer_ids" and isinstance(value, list):
            shifted = [key for key in (TAPS, VLLM_TAPS) if self.get(key)]
            paths = [] if TAPS in shifted and not self.get(name) else paths
            paths += [key for key in (_DSPARK_TAPS,) if self.get(key)]
            return dict.fromkeys(paths, value) | {key: [n + 1 for n in value] for key in shifted}
        if name == "is_causal" and is_speculators:
            return {name: True if value is True else REMOVE}
        if name == "is_causal" and self.stated.variant_keys.nests_causal:
            paths = list(field.read)
        if name == "sample_from_anchor" and not is_speculators:
            paths = [*held, *self.stated.variant_keys.anchor_keys] or paths
        return dict.fromkeys(paths, value)

    @cached_property
    def loaded(self) -> EffectiveConfig:
        """The config after transformers has filled its gaps."""
        effective = EffectiveConfig(self.keys)
        hf_config.load_by_model_type(effective, self.place(""), fallback="qwen3")
        return effective

    @cached_property
    def values(self) -> dict[str, Any]:
        """Every field by its flat name, in the one spelling in which values are compared."""
        return comparable(self.stated)

    @property
    def qwen3_keys(self) -> dict[str, Any]:
        """The keys that Qwen3Config gets; none if another class gets them."""
        section = self.get(self.place("").rstrip(".")) or self.keys
        is_qwen3 = self.layout != "gguf" and section.get("model_type", "qwen3") == "qwen3"
        return section if is_qwen3 else {}

    @property
    def variant(self) -> Variant:
        return variant_named(self.stated.variant)

    @property
    def is_dflash(self) -> bool:
        if self.layout == "speculators" and self.variant.is_last_resort:
            return "block_size" in self.keys or self.variant.is_dflash  # a kind that is new here
        is_marked = self.layout == "z-lab" and any(key in self.keys for key in _DFLASH_MARKS)
        return is_marked or self.variant.is_dflash

    @property
    def bundles_drafter(self) -> bool:
        """Whether it is that of a target whose checkpoint holds a DSpark drafter too."""
        keys = ("dspark_config", *_PREFIXED.values())
        return not self.is_dflash and any(self.get(key) is not None for key in keys)

    @property
    def has_foreign_architectures(self) -> bool:
        names = " ".join(self.get("architectures") or [])
        parts = filter(None, (each.architecture_part for each in VARIANTS if each.is_dflash))
        return self.layout == "z-lab" and not any(part in names for part in parts)

    @property
    def has_foreign_model_type(self) -> bool:
        """A vendor's own class may come with its own config class."""
        stated, usual = self.get("model_type"), ("qwen3", self.stated.variant_keys.model_type)
        is_foreign = stated is None or (stated not in usual and self.is_fully_known)
        return self.layout == "z-lab" and is_foreign

    @property
    def is_fully_known(self) -> bool:
        """Whether every key and tensor of its class has a rule here, or the class is a slip."""
        if self.layout != "z-lab":
            return self.variant.is_supported
        if self.has_foreign_architectures:
            return True
        if self.variant.other_architectures:
            return not self.variant.is_vendors(self.keys)
        return variant_named(self.variant.family).architecture in self.get("architectures")

    @property
    def window_is_switched_off(self) -> bool:
        """Qwen3Config clears the window; the classes of other model types do not."""
        is_cleared = self.loaded.values["sliding_window"].value is None
        has_own = self.get(f"{NESTED}.use_swa") and self.get(f"{NESTED}.swa_window_size")
        return bool(
            self.stated.slides and self.stated.sliding_window and is_cleared and not has_own
        )

    @property
    def claimed_anatomy(self) -> Anatomy:
        """The anatomy that weights would have if the config were right."""
        stated = self.stated
        sizes = {**stated.values, "num_taps": len(self.taps)}
        return Anatomy(
            stated.variant_keys.name,
            Geometry(*(sizes.get(part.name, 0) for part in fields(Geometry))),
            attention_bias=bool(stated.attention_bias),
            draft_vocab_size=stated.draft_vocab_size,
            variant_shapes={
                f.name: stated[f.name] for f in stated.variant_keys.fields if f.seen_in
            },
        )

    @property
    def recorded_target(self) -> str | None:
        return self.note.target or verifier_name(self.keys)

    @property
    def is_searched(self) -> bool:
        """Whether a whole search by recover wrote the config. Older notes only hint at that."""
        if self.note.searched is not None:
            return self.note.searched
        if self.note.measured is not None:
            return bool(self.note.measured.keys() - {"target_layer_ids"})
        return self.path is not None and self.path.name == RECOVERED_NAME

    def is_measured(self, name: str) -> bool:
        """Whether the value is still the one that recover measured, or that smoke preferred."""
        measured = (self.note.preferred or {}) | (self.note.measured or {})
        return name in measured and same(jsonable(self.stated.get(name)), measured[name])

    def require_usable(self) -> None:
        """For a caller that must not leave a value that cannot be read to a default."""
        if self.unusable:
            raise ForgeError.of(self.unusable[0])

    def _typed(self) -> dict[str, Any]:
        removed: dict[str, Any] = {}
        for path, kind in _PLACES.items():
            if (written := lookup(self.file.raw, path)) is None:
                continue
            name = path.rpartition(".")[2]
            try:
                value = jsonable(kind.read(written, path, self.origin))
                if name in _ZERO_MEANS_OFF and value <= 0:
                    removed[path] = None
                elif value != _UNSET.get(path) and (bound := kind.broken_bound(value)):
                    said = f"In {self.origin}, {path} is {json.dumps(value)[:80]}"
                    message = f"{said}; it must be {bound}."
                    raise ForgeError("config-value-invalid", message, f"Correct {path}.")
                elif _is_miswritten(written, value, kind):
                    self.retyped[path] = value
            except ForgeError as failure:
                removed[path] = REMOVE
                self.unusable.append(failure.finding)
                self.dropped.append(name)
        return Cure(keys=self.retyped | removed).applied_to(self.file.raw)

    def _read(self) -> StatedConfig:
        """Only the open-ended RoPE objects can still be at fault."""
        try:
            stated = read_stated(self.keys, self.origin, TABLE)
            for name, fault in rope_faults(stated):
                message = f"In {self.origin}, {fault}."
                raise ForgeError("config-value-invalid", message, f"Correct or remove {name}.")
        except ForgeError as failure:
            names = (*_ROPE_GROUPS, "partial_rotary_factor")
            paths = [prefix + name for prefix in ("", f"{LAYERS}.") for name in names]
            removal = Cure(keys=dict.fromkeys(filter(self.get, paths), REMOVE))
            self.keys = removal.applied_to(self.keys)
            self.unusable.append(failure.finding)
            self.dropped.append("rope_theta")
            return read_stated(self.keys, self.origin, TABLE)
        return stated


def _is_miswritten(written: Any, value: Any, kind: kinds.Kind) -> bool:
    """1e7 is a fine theta, but 16.0 is not a count and "16" is neither."""
    if kind.schema["type"] == "number":
        return isinstance(written, str)
    return json.dumps(written) != json.dumps(value)
