"""Rules on what transformers refuses to load or build. Nearly every engine goes through it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dflash_forge.config.bounds import SERVER_ROPE_TYPES, scaling_fault
from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.config.rope import ROPE_KEYS
from dflash_forge.config.values import SERVER_ACTIVATIONS
from dflash_forge.core.findings import Finding, listed
from dflash_forge.engines.config_class import QWEN3_DEFAULTS, TYPED_KEYS
from dflash_forge.engines.effective import NoValue
from dflash_forge.engines.registry import parse_engine
from dflash_forge.rules.edits import Edit
from dflash_forge.rules.inputs import CheckInputs, Outcomes, error_if

_SAVING_KEYS = ("attention_dropout", "initializer_range", "tie_word_embeddings", "use_cache")
_NEVER_NULL = (
    *(key for key in QWEN3_DEFAULTS if key != "num_key_value_heads"),
    *(*_SAVING_KEYS, "max_window_layers", "use_sliding_window"),
)
_STRICTLY_TYPED = (*TYPED_KEYS, *_SAVING_KEYS, "dtype", "torch_dtype", *ROPE_KEYS)
_BUILT_BY_TRANSFORMERS = ("z-lab", "speculators")  # servers build their own layers


def nulls(inputs: CheckInputs) -> Outcomes:
    section = _section(inputs)
    paths = [inputs.place(key) for key in _NEVER_NULL if section.get(key, 0) is None]
    if paths:
        yield _refusal(
            inputs, f"{listed(paths)} cannot be null", "Give a value, or remove the key."
        )
        yield from (Edit(path, NoValue.ABSENT, "null is refused") for path in paths)
    if isinstance(spread := section.get("initializer_range"), int):
        path = inputs.place("initializer_range")
        yield _refusal(inputs, f"{path} needs a decimal point", f"Write {float(spread)}.")
        yield Edit(path, float(spread), "the same value, as the type that engines expect")


def rope(inputs: CheckInputs) -> Outcomes:
    """As transformers sees it: rope_scaling replaces rope_parameters, and a null is a value."""
    section = _section(inputs)
    name = "rope_scaling" if section.get("rope_scaling") else "rope_parameters"
    if "rope_theta" in inputs.typed.dropped:
        return
    for fault in _rope_faults(section, name):
        fix = f"Give {inputs.place(name)} one rope_type, its parameters and rope_theta."
        yield _refusal(inputs, fault, fix)


def _rope_faults(section: dict[str, Any], name: str) -> Iterator[str]:
    group = section.get(name) or {}
    kind = group.get("rope_type", group.get("type", "default"))
    if any(isinstance(value, dict) for value in group.values()):
        yield f"{name} is split by layer type, which a drafter's layers do not take"
    elif group.get("rope_theta", section.get("rope_theta", 0)) is None:
        yield "rope_theta cannot be null"
    elif group.get("partial_rotary_factor", 1) is None:
        yield f"{name}.partial_rotary_factor cannot be null"
    elif kind not in ("default", "mrope"):
        nulls = [
            key
            for key in ("factor", "original_max_position_embeddings")
            if group.get(key, 1) is None
        ]
        if fault := scaling_fault({**group, "rope_type": kind}):
            yield f"in {name}, {fault}"
        elif nulls:
            yield f"{name}.{nulls[0]} cannot be null"


def servers_only(inputs: CheckInputs) -> Outcomes:
    section = _section(inputs)
    group = section.get("rope_scaling") or section.get("rope_parameters") or {}
    kind, activation = group.get("rope_type", group.get("type")), section.get("hidden_act")
    for what, is_so, server in (
        (f"the rope_type {kind}", kind in (*SERVER_ROPE_TYPES, "mrope"), "vLLM"),
        (f"the activation {activation}", activation in SERVER_ACTIVATIONS, "SGLang"),
    ):
        if is_so:
            yield Finding(
                "config-unloadable",
                error_if(inputs.engine in _BUILT_BY_TRANSFORMERS),
                f"transformers cannot build a drafter with {what}, though {server} has it.",
                f"Serve with {server}, if the drafter was trained with it.",
            )


def with_refusals(findings: list[Finding], inputs: CheckInputs) -> list[Finding]:
    """A fault that Qwen3Config refuses is an error, also where no engine is named."""
    if not _stops_at_refusal(inputs) or not _section(inputs):
        return findings
    refused = {stop.code for stop in inputs.loaded.stops} & {"layer-types-length"}
    if set(inputs.spec.layer_types or ()) - {FULL, SLIDING, "linear_attention"}:
        refused.add("layer-types-foreign")
    strict = tuple(map(inputs.place, _STRICTLY_TYPED))
    if any(edit.path.startswith(strict) for edit in inputs.typed.retyped):
        refused.add("config-value-type")
    return [
        replace(found, severity="error") if found.code in refused else found for found in findings
    ]


def _section(inputs: CheckInputs) -> dict[str, Any]:
    """The keys that Qwen3Config gets; none if another class gets them."""
    section = inputs.get(inputs.place("").rstrip(".")) or inputs.config
    is_qwen3 = inputs.layout != "gguf" and section.get("model_type", "qwen3") == "qwen3"
    return section if is_qwen3 else {}


def _stops_at_refusal(inputs: CheckInputs) -> bool:
    return inputs.engine is None or parse_engine(inputs.engine).engine.strictly_typed


def _refusal(inputs: CheckInputs, cause: str, fix: str) -> Finding:
    message = f"transformers cannot load or build this config: {cause}."
    return Finding("config-unloadable", error_if(_stops_at_refusal(inputs)), message, fix)


RULES = (nulls, rope, servers_only)
