"""How the fields of two drafters differ, or of a drafter and its target, and what that does."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.config.fields import FIXES_SHAPES, Impact
from dflash_forge.config.model import SLIDING, comparable, same
from dflash_forge.core.findings import Finding
from dflash_forge.core.redaction import without_secrets
from dflash_forge.core.typed_json import jsonable
from dflash_forge.drafters.drafter import Drafter
from dflash_forge.drafters.reference import Reference
from dflash_forge.drafters.registry import FIELDS, TABLE, variant_named
from dflash_forge.engines.engine import engine_named
from dflash_forge.rules import layers, taps, target
from dflash_forge.rules.case import Case
from dflash_forge.rules.keys import KEY_USES, meaningful_keys
from dflash_forge.rules.rule import evidence_of, rules_in
from dflash_forge.rules.typed_config import VLLM_TAPS
from dflash_forge.targets.facts import TargetFacts, is_padded_size

NOT_RATED = "no rule here reads this key; not rated"
_RATINGS: dict[str, tuple[Impact, str]] = {
    "variant": ("breaks", "another architecture, with other tensors"),
    "num_taps": ("breaks", FIXES_SHAPES),
    **{name: (each.rating, each.why) for name, each in FIELDS.items()},
    "mrope_section": ("none", "text has one position for each token"),
}
# What only another engine refuses is left to `validate --engine`.
_LOADERS = ("z-lab", "vllm", "sglang")
# The code with which a loader refuses some values of a field.
_REFUSALS = {
    "target_layer_ids": "taps-duplicate",
    "hidden_act": "hidden-act-unusual",
    "mrope_section": "rope-mrope",
}
_REQUIRED = ("target_layer_ids", "mask_token_id", "num_target_layers")
_ALWAYS_SET = ("target_layer_ids", "mask_token_id", "block_size", "rope_theta", "layer_types")
_RULES = rules_in(layers, taps, target)  # those that guard a field are among these
_BOUNDED = (  # by the target, or by each other
    *("hidden_size", "target_hidden_size", "num_hidden_layers", "vocab_size"),
    *("num_target_layers", "target_layer_ids", "mask_token_id"),
)
# Nothing depends on these, so one side's silence is no difference.
_INFORMATIVE = [name for name in TABLE.fixed_by("saving") if FIELDS[name].rating == "none"]
# What a layout has no key for.
_NOT_HELD = {
    "speculators": ("num_target_layers",),
    "gguf": (
        *("num_target_layers", "attention_bias", "attention_sink_bias", "has_own_lm_head"),
        *("draft_vocab_size", "quantization_config", "rope_is_neox_style"),
        *(name for name in TABLE.variant_fields if not FIELDS[name].gguf),
    ),
}
_LEFT_OUT = "it is left out, and the default that engines use does not fit the weights"
_SPELLINGS = {
    "use_sliding_window": "without it the window is cleared and sliding layers fail",
    "architectures": "engines pick the drafter's class by this name",
    "model_type": "engines pick the config class, and so its defaults, by this name",
}
QUANTIZED = "quantized differently"
_SHARED_TABLES = "the drafter uses the target's embedding and head, all but their padding"
_OWN_HEADS = "free: a drafter's heads are its own"
_USUALLY_SAME = "free, though most drafters copy the target's"
_FREE_OF_TARGET = {
    "num_hidden_layers": "free: a drafter is meant to be shallow",
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "head_dim"), _OWN_HEADS),
    "intermediate_size": "free: a drafter's MLP is its own",
    **dict.fromkeys(("rope_theta", "rms_norm_eps"), _USUALLY_SAME),
    "partial_rotary_factor": "free: drafters do not inherit it",
}


@dataclass(frozen=True)
class Difference:
    field: str
    a: Any
    b: Any
    impact: Impact
    reason: str


@dataclass(frozen=True)
class Side:
    """One argument of diff: a record, or a Case that holds either a drafter or a target."""

    name: str
    case: Case = field(default_factory=Case)
    reference: Reference | None = None
    findings: tuple[Finding, ...] = ()

    @property
    def kind(self) -> str:
        if self.reference or self.case.target:
            return "reference" if self.reference else "target"
        parts = {"config": self.case.config, "checkpoint": self.case.drafter.checkpoint}
        return " and ".join(name for name, part in parts.items() if part)

    @cached_property
    def values(self) -> dict[str, Any]:
        """By flat name. A field that is not here is unknown; None is known to be unset."""
        if self.reference:
            values = _recorded_values(self.reference)
        elif self.case.config:
            values = _config_values(self.case)
        else:
            return _shown_values(self.case.anatomy) if self.case.anatomy else {}
        taps = values.get("target_layer_ids")
        return values | {"num_taps": len(taps)} if taps else values

    @cached_property
    def unloadable(self) -> dict[str, str]:
        """The fields that are wrong whatever the drafter is compared with, and why."""
        values = self.values
        judged = _judged(self.case, values) if self.case.config else {}
        faults = {name: found.message for name, found in judged.items()}
        own = (each.name for each in TABLE.keys_of(values.get("variant")).fields)
        absent = (name for name in (*_REQUIRED, *own) if values.get(name, 0) in (None, []))
        faults |= dict.fromkeys(absent, "It is missing, which stops some engines.")
        if values.get("sliding_window", 0) is None and SLIDING in (values.get("layer_types") or ()):
            faults["sliding_window"] = "Sliding layers have no window."
        return faults

    @cached_property
    def misspelt(self) -> dict[str, tuple[Any, Any]]:
        """Spellings that stop an engine, by key: what is written, and what would work."""
        if not (config := self.case.config):
            return {}
        found: dict[str, tuple[Any, Any]] = {}
        if config.window_is_switched_off:
            found["use_sliding_window"] = (False, True)
        for name, value in self.case.resolved.values.items():
            is_from_shape = self.case.resolved.origins[name] == "shape"
            if is_from_shape and config.loaded.value(name) not in (None, value):
                found[name] = (None, value)
        if (usual := config.variant.architecture) and config.has_foreign_architectures:
            found["architectures"] = (config.get("architectures"), [usual])
        if usual and config.has_foreign_model_type:
            found["model_type"] = (config.get("model_type"), "qwen3")
        return found

    @cached_property
    def second_values(self) -> dict[str, Any]:
        """A field's other places, where they hold another value than the config means."""
        if not (config := self.case.config):
            return {}
        found = {}
        for name, each in FIELDS.items():
            meant = None if each.rating == "none" else jsonable(config.stated.get(name))
            for path, value in config.places_of(name).items():
                if meant is not None and not isinstance(value, dict) and not same(value, meant):
                    # Named so that it is not taken for the field that the config means.
                    found[f"{path} (top level)" if path in FIELDS else path] = value
        if (ids := config.get(VLLM_TAPS)) not in (None, [tap + 1 for tap in config.taps]):
            found[VLLM_TAPS] = ids
        return found

    def refusal(self, name: str) -> str | None:
        """Why this side cannot be loaded with its value of a field."""
        if name in self.unloadable or not (name in _REFUSALS and self.case.config):
            return self.unloadable.get(name)
        for engine in map(engine_named, _LOADERS):
            for stop in engine.read(self.case.config.keys, None).stops:
                if stop.code == _REFUSALS[name]:
                    return f"{engine.title} {stop.message}"
        return None

    def is_defaulted(self, name: str) -> bool:
        """Whether the value was filled in silently, as an engine would."""
        if not self.case.config:
            return False
        is_lost = name == "rope_theta" and self.values[name] != self.case.resolved.get(name)
        return is_lost or name in self.case.resolved.defaulted


def _config_values(case: Case) -> dict[str, Any]:
    config, values = case.require_config(), comparable(case.resolved)
    # Where rope_scaling has replaced the group that held the theta, a default is loaded.
    if (theta := config.loaded.value("rope_theta")) not in (None, values["rope_theta"]):
        values["rope_theta"] = theta
    unheld = (*_INFORMATIVE, *_NOT_HELD.get(config.layout, ()))
    return {k: v for k, v in values.items() if k not in unheld or v not in (None, FIELDS[k].off)}


def _recorded_values(reference: Reference) -> dict[str, Any]:
    """A record of a whole config knows that the features it does not mention are off."""
    seen = {*reference.values, "variant"}
    if reference.whole:
        seen |= {name for name, each in FIELDS.items() if each.switch or each.optional}
        seen |= {"mrope_section", *TABLE.variant_fields}
    values = {name: value for name, value in comparable(reference.stated).items() if name in seen}
    return {k: v for k, v in values.items() if v is not None or k not in _INFORMATIVE}


def _shown_values(anatomy: Anatomy) -> dict[str, Any]:
    values: dict[str, Any] = {"variant": variant_named(anatomy.variant).family}
    if anatomy.geometry:
        own = (FIELDS[name] for name in TABLE.variant_fields)
        values |= {each.name: each.off for each in own if each.fixed_by == "shape"}
        for name, value in anatomy.config_values.items():
            if FIELDS[name].fixed_by != "saving":
                values[name] = FIELDS[name].off if value is None else value
        values["num_taps"] = anatomy.geometry.num_taps
    return values


def compare_fields(a: Side, b: Side) -> Iterator[Difference]:
    """Only what both sides know is compared."""
    both_list_taps = all("target_layer_ids" in side.values for side in (a, b))
    known = a.values.keys() & b.values.keys()
    if both_list_taps:
        known.discard("num_taps")
    for name in _RATINGS:
        if name in known and not same(a.values[name], b.values[name]):
            impact, reason = _rate_field(name, a, b)
            for label, side in (("A", a), ("B", b)):
                if side.is_defaulted(name):
                    reason += f"; {label}'s value is a silent default"
            yield Difference(name, a.values[name], b.values[name], impact, reason)
    if both_list_taps:  # neither is bare weights
        for key, (_, working) in (a.misspelt | b.misspelt).items():
            first, second = (side.misspelt.get(key, (working,))[0] for side in (a, b))
            if first != second:
                impact = "acceptance" if key == "model_type" and first and second else "breaks"
                yield Difference(key, first, second, impact, _SPELLINGS.get(key, _LEFT_OUT))
        reason = "it contradicts the field's other place, and some engines take this one"
        for key, first, second in _unequal(a.second_values, b.second_values):
            yield Difference(key, first, second, "acceptance", reason)
    if a.case.config and b.case.config:
        extras = meaningful_keys(a.case.config.stated), meaningful_keys(b.case.config.stated)
        for key, first, second in _unequal(*extras):
            if use := KEY_USES.get(key):
                impact = "breaks" if use.reshapes else "acceptance"
                reason = f"{engine_named(use.engine).title} {use.does}"
                yield Difference(key, first, second, impact, reason)
            else:
                first, second = without_secrets({key: [first, second]})[key]
                yield Difference(key, first, second, "none", NOT_RATED)


def not_compared(a: Side, b: Side) -> list[str]:
    """Fields that matter and that a side does not know, but for features that seem to be off."""
    return [
        name
        for name, (impact, _) in _RATINGS.items()
        if impact != "none"
        and not (name in a.values and name in b.values)
        and (name in _ALWAYS_SET or (a.values | b.values).get(name) not in (None, False, 1))
    ]


def must_match(drafter: Side, target: TargetFacts) -> list[Difference]:
    """One row for each requirement, drafter first. Its impact is `none` where it is met."""
    values, depth, rows = drafter.values, target.num_hidden_layers, target.vocab_size
    faults = _judged(Case(Drafter("", config=drafter.case.drafter.config), target), values)
    ours = values | {"hidden_size": values.get("target_hidden_size") or values.get("hidden_size")}
    requirements = {
        "hidden_size": (target.hidden_size, "the drafter reads the target's hidden states"),
        "vocab_size": (rows, _SHARED_TABLES),
        "num_target_layers": (depth, "it is the target's depth"),
        "target_layer_ids": (f"0 to {depth - 1}", "each tap is a layer of the target"),
        "mask_token_id": (f"0 to {rows - 1}", "the mask is a row of the target's embedding"),
    }
    impacts: dict[str, Impact] = {
        name: "breaks" if found.severity == "error" else "acceptance"
        for name, found in faults.items()
    }
    return [
        Difference(name, ours[name], theirs, impacts.get(name, "none"), reason)
        for name, (theirs, reason) in requirements.items()
        if ours.get(name) is not None
    ]


def free_differences(drafter: Side, target: TargetFacts) -> Iterator[Difference]:
    for name, reason in _FREE_OF_TARGET.items():
        ours, theirs = drafter.values.get(name), getattr(target, name)
        if None not in (ours, theirs) and ours != theirs:
            yield Difference(name, ours, theirs, "none", reason)


def _judged(case: Case, values: dict[str, Any]) -> dict[str, Finding]:
    """What validate's rules make of the values, with those that the file leaves out put in."""
    case = case if case.config else case.with_config({})
    config = case.require_config()
    gaps = {n: values[n] for n in _BOUNDED if values.get(n) is not None and config.omits(n)}
    given = evidence_of(case.cured(config.setting(gaps)), [])
    guards = ((rule.guards, rule) for rule in _RULES if not rule.lacks(given))
    return {name: found for name, rule in guards if name for found in rule.run(given)}


def _rate_field(name: str, a: Side, b: Side) -> tuple[Impact, str]:
    for label, side in (("A", a), ("B", b)):
        if fault := side.refusal(name):
            return "breaks", f"in {label}: {fault.removesuffix('.')}"
    if name == "target_layer_ids" and a.values["num_taps"] != b.values["num_taps"]:
        return "breaks", "the number of taps fixes the shape of fc"
    values = a.values[name], b.values[name]
    if name == "vocab_size" and all(values) and is_padded_size(max(values), min(values)):
        return "none", "the rows between them look like padding"
    if name == "num_target_layers" and all(values):
        tapped = [tap for side in (a, b) for tap in side.values.get("target_layer_ids") or ()]
        if max(tapped, default=0) >= min(values):
            return "breaks", "a tap lies outside the shallower target"
    if name == "quantization_config" and is_requantized(a, b):
        return "acceptance", QUANTIZED
    return _RATINGS[name]


def is_requantized(a: Side, b: Side) -> bool:
    """Whether both have weights of one shape, stored in two ways. Each loads as it is."""
    ours, theirs = a.case.anatomy, b.case.anatomy
    if not (ours and theirs and ours.geometry):
        return False
    return ours.geometry == theirs.geometry and ours.quantization != theirs.quantization


def _unequal(a: dict[str, Any], b: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    return [(key, a.get(key), b.get(key)) for key in a | b if not same(a.get(key), b.get(key))]
