"""Rules on what the schema refuses, or transformers, which nearly every engine goes through."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from dflash_forge.config.dialects import schema_problem
from dflash_forge.config.kinds import SERVER_ACTIVATIONS
from dflash_forge.config.rope import ROPE_KEYS, SERVER_ROPE_TYPES, scaling_fault
from dflash_forge.core.findings import REMOVE, Cure, Finding, listed, warning
from dflash_forge.engines.effective import lookup
from dflash_forge.engines.hf_config import QWEN3_DEFAULTS, TYPED_KEYS
from dflash_forge.rules.case import Case
from dflash_forge.rules.rule import Outcomes, error_if, rule
from dflash_forge.rules.typed_config import TypedConfig

_RETYPED = "the same value, as the type that engines expect"
_SAVING_KEYS = ("attention_dropout", "initializer_range", "tie_word_embeddings", "use_cache")
_NEVER_NULL = (
    *(key for key in QWEN3_DEFAULTS if key != "num_key_value_heads"),
    *(*_SAVING_KEYS, "max_window_layers", "use_sliding_window"),
)
_STRICTLY_TYPED = (*TYPED_KEYS, *_SAVING_KEYS, "dtype", "torch_dtype", *ROPE_KEYS)
_BUILT_BY_TRANSFORMERS = ("z-lab", "speculators")  # servers build their own layers


def is_strictly_typed(case: Case) -> bool:
    """Whether a refusal by transformers' config class stops the engine, as it does most."""
    return case.release is None or case.release.engine.strictly_typed


@rule("value-types")
def value_types(case: Case, config: TypedConfig) -> Outcomes:
    """Each known key has a usable value, of the JSON type that engines expect."""
    yield from config.unusable
    if retyped := config.retyped:
        shown = [f"{path} is {json.dumps(lookup(config.file.raw, path))[:60]}" for path in retyped]
        strict = tuple(map(config.place, _STRICTLY_TYPED))
        is_refused = config.qwen3_keys and any(path.startswith(strict) for path in retyped)
        yield Finding(
            "config-value-type",
            error_if(is_refused and is_strictly_typed(case)),
            f"Values have the wrong JSON type or spelling: {listed(shown)}.",
            f"Write {listed([json.dumps(value)[:60] for value in retyped.values()])}.",
            Cure(_RETYPED, retyped),
        )


@rule("config-class")
def config_class(case: Case, config: TypedConfig) -> Outcomes:
    """Qwen3Config takes the values. To it a null is one, and rope_scaling hides rope_parameters."""

    def refusal(cause: str, fix: str, cure: Cure | None = None) -> Finding:
        message = f"transformers cannot load or build this config: {cause}."
        return Finding("config-unloadable", error_if(is_strictly_typed(case)), message, fix, cure)

    keys = config.qwen3_keys
    if paths := [config.place(key) for key in _NEVER_NULL if keys.get(key, 0) is None]:
        cure = Cure("null is refused", dict.fromkeys(paths, REMOVE))
        yield refusal(f"{listed(paths)} cannot be null", "Give a value, or remove the key.", cure)
    if isinstance(spread := keys.get("initializer_range"), int):
        path = config.place("initializer_range")
        cure = Cure(_RETYPED, {path: float(spread)})
        yield refusal(f"{path} needs a decimal point", f"Write {float(spread)}.", cure)
    name = "rope_scaling" if keys.get("rope_scaling") else "rope_parameters"
    if "rope_theta" not in config.dropped:
        fix = f"Give {config.place(name)} one rope_type, its parameters and rope_theta."
        yield from (refusal(fault, fix) for fault in _rope_faults(keys, name))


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
        needed = ("factor", "original_max_position_embeddings")
        if fault := scaling_fault({**group, "rope_type": kind}):
            yield f"in {name}, {fault}"
        elif nulls := [key for key in needed if group.get(key, 1) is None]:
            yield f"{name}.{nulls[0]} cannot be null"


@rule("server-only-values")
def server_only_values(case: Case, config: TypedConfig) -> Outcomes:
    """transformers has the kind of RoPE and the activation, and not only a server."""
    keys = config.qwen3_keys
    group = keys.get("rope_scaling") or keys.get("rope_parameters") or {}
    kind, activation = group.get("rope_type", group.get("type")), keys.get("hidden_act")
    for what, is_so, server in (
        (f"the rope_type {kind}", kind in (*SERVER_ROPE_TYPES, "mrope"), "vLLM"),
        (f"the activation {activation}", activation in SERVER_ACTIVATIONS, "SGLang"),
    ):
        if is_so:
            yield Finding(
                "config-unloadable",
                error_if(case.engine_name in _BUILT_BY_TRANSFORMERS),
                f"transformers cannot build a drafter with {what}, though {server} has it.",
                f"Serve with {server}, if the drafter was trained with it.",
            )


@rule("schema")
def schema(config: TypedConfig, found: list[Finding]) -> Outcomes:
    """The config fits the schema. The other rules name the usual violations, with better advice."""
    is_ours = config.layout != "speculators" and not config.variant.is_vendors(config.keys)
    if not is_ours or any(each.severity != "info" for each in found):
        return
    stand_ins = {"vocab_size": 1, "num_target_layers": 1}  # their own rules say who needs them
    if problem := schema_problem(stand_ins | config.keys):
        message = f"The config does not fit the schema: {problem}."
        yield warning("schema-violation", message, "Correct it.")
