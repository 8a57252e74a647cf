"""How two drafters' fields differ, or a drafter's from its target's, and how much that matters."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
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
from dflash_forge.rules.keys import KEY_USES, VLLM_TAPS, meaningful_keys
from dflash_forge.rules.rule import evidence_of, rules_in
from dflash_forge.targets.facts import TargetFacts

IMPACTS: tuple[Impact, ...] = ("breaks", "acceptance", "none")
NOT_RATED = "no rule here reads this key; not rated"
_RATINGS: dict[str, tuple[Impact, str]] = {
    "variant": ("breaks", "another architecture, with other tensors"),
    "num_taps": ("breaks", FIXES_SHAPES),
    **{name: (each.rating, each.why) for name, each in FIELDS.items()},
    "mrope_section": ("breaks", "vLLM refuses sections that do not add up to half a head"),
}
_REQUIRED = ("target_layer_ids", "mask_token_id", "num_target_layers", *TABLE.variant_fields)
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
    "model_type": "engines pick the config class by this name",
}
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
class Description:
    """A drafter by flat name. One that is not in `values` is unknown; None is known to be unset."""

    values: dict[str, Any]
    defaulted: frozenset[str] = frozenset()  # filled in silently, as an engine would
    unloadable: dict[str, str] = field(default_factory=dict)  # and why
    other_keys: dict[str, Any] | None = None  # keys that no field explains, if all were seen
    # Spellings that stop an engine, by key: what is written, and what would work.
    misspelt: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    second_values: dict[str, Any] = field(default_factory=dict)  # some engine prefers each

    @classmethod
    def of_config(cls, case: Case) -> Description:
        config = case.require_config()
        values, filled = comparable(case.resolved), set(case.resolved.defaulted)
        if (theta := config.loaded.value("rope_theta")) not in (None, values["rope_theta"]):
            values["rope_theta"] = theta  # rope_scaling has replaced the group that held it
            filled.add("rope_theta")
        for name in (*_INFORMATIVE, *_NOT_HELD.get(config.layout, ())):
            if values[name] in (None, FIELDS[name].off):
                del values[name]
        unloadable = {name: found.message for name, found in _judged(case, values).items()}
        return cls(
            _with_tap_count(values),
            frozenset(filled),
            unloadable | _missing(values),
            meaningful_keys(config.spec),
            dict(_misspelt(case)),
            dict(_second_values(case)),
        )

    @classmethod
    def of_reference(cls, reference: Reference) -> Description:
        """A record of a whole config knows that the features it does not mention are off."""
        seen = {*reference.values, "variant"}
        if reference.whole:
            seen |= {name for name, each in FIELDS.items() if each.switch or each.optional}
            seen |= {"mrope_section", *TABLE.variant_fields}
        values = {name: value for name, value in comparable(reference.spec).items() if name in seen}
        values = {k: v for k, v in values.items() if v is not None or k not in _INFORMATIVE}
        return cls(_with_tap_count(values), unloadable=_missing(values))

    @classmethod
    def of_weights(cls, anatomy: Anatomy) -> Description:
        values: dict[str, Any] = {"variant": variant_named(anatomy.variant).family}
        if anatomy.geometry:
            own = (FIELDS[name] for name in TABLE.variant_fields)
            values |= {each.name: each.off for each in own if each.fixed_by == "shape"}
            for name, value in anatomy.config_values.items():
                if FIELDS[name].fixed_by != "saving":
                    values[name] = FIELDS[name].off if value is None else value
            values["num_taps"] = anatomy.geometry.num_taps
        return cls(values, unloadable=_missing(values))

    @property
    def faults(self) -> set[str]:
        """The fields and keys that are wrong whatever the drafter is compared with."""
        return {*self.unloadable, *self.misspelt, *self.second_values}


def compare_fields(a: Description, b: Description) -> Iterator[Difference]:
    """Only what both sides know is compared."""
    both_list_taps = all("target_layer_ids" in side.values for side in (a, b))
    for name in _RATINGS:
        is_known = (
            name in a.values and name in b.values and not (name == "num_taps" and both_list_taps)
        )
        if is_known and not same(a.values[name], b.values[name]):
            impact, reason = _rating(name, a, b)
            for label, side in (("A", a), ("B", b)):
                if name in side.defaulted:
                    reason += f"; {label}'s value is a silent default"
            yield Difference(name, a.values[name], b.values[name], impact, reason)
    if both_list_taps:  # neither is bare weights
        for key, (_, working) in (a.misspelt | b.misspelt).items():
            first, second = (side.misspelt.get(key, (working,))[0] for side in (a, b))
            if first != second:
                yield Difference(key, first, second, "breaks", _SPELLINGS.get(key, _LEFT_OUT))
        reason = "it contradicts the field's other place, and some engines take this one"
        for key, first, second in _unequal(a.second_values, b.second_values):
            yield Difference(key, first, second, "acceptance", reason)
    if a.other_keys is not None and b.other_keys is not None:
        for key, first, second in _unequal(a.other_keys, b.other_keys):
            if use := KEY_USES.get(key):
                reason = f"{engine_named(use.engine).title} {use.does}"
                yield Difference(
                    key, first, second, "breaks" if use.reshapes else "acceptance", reason
                )
            else:
                first, second = without_secrets({key: [first, second]})[key]
                yield Difference(key, first, second, "none", NOT_RATED)


def not_compared(a: Description, b: Description) -> list[str]:
    """Fields that matter and that a side does not know, but for features that seem to be off."""
    return [
        name
        for name, (impact, _) in _RATINGS.items()
        if impact != "none"
        and not (name in a.values and name in b.values)
        and (name in _ALWAYS_SET or (a.values | b.values).get(name) not in (None, False, 1))
    ]


def must_match(case: Case, drafter: Description, target: TargetFacts) -> list[Difference]:
    """One row for each requirement, drafter first. Its impact is `none` where it is met."""
    values, depth, rows = drafter.values, target.num_hidden_layers, target.vocab_size
    faults = _judged(Case(Drafter("", config=case.drafter.config), target), values)
    ours = values | {"hidden_size": values.get("target_hidden_size") or values.get("hidden_size")}
    requirements = {
        "hidden_size": (target.hidden_size, "the drafter reads the target's hidden states"),
        "vocab_size": (
            rows,
            "the drafter uses the target's embedding and head, all but their padding",
        ),
        "num_target_layers": (depth, "it is the target's depth"),
        "target_layer_ids": (f"0 to {depth - 1}", "each tap is a layer of the target"),
        "mask_token_id": (f"0 to {rows - 1}", "the mask is a row of the target's embedding"),
    }
    return [
        Difference(name, ours[name], theirs, "breaks" if name in faults else "none", reason)
        for name, (theirs, reason) in requirements.items()
        if ours.get(name) is not None
    ]


def free_differences(drafter: Description, target: TargetFacts) -> Iterator[Difference]:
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


def _missing(values: dict[str, Any]) -> dict[str, str]:
    absent = (name for name in _REQUIRED if values.get(name, 0) in (None, []))
    missing = dict.fromkeys(absent, "It is missing, which stops some engines.")
    if values.get("sliding_window", 0) is None and SLIDING in (values.get("layer_types") or ()):
        missing["sliding_window"] = "Sliding layers have no window."
    return missing


def _with_tap_count(values: dict[str, Any]) -> dict[str, Any]:
    taps = values.get("target_layer_ids")
    return values | {"num_taps": len(taps)} if taps else values


def _misspelt(case: Case) -> Iterator[tuple[str, tuple[Any, Any]]]:
    config = case.require_config()
    if config.window_is_switched_off:
        yield "use_sliding_window", (False, True)
    for name, origin in case.resolved.origins.items():
        value = case.resolved.get(name)
        if origin == "shape" and config.loaded.value(name) not in (None, value):
            yield name, (None, value)
    if (usual := config.variant.architecture) and config.has_foreign_architectures:
        yield "architectures", (config.get("architectures"), [usual])
    if usual and config.has_foreign_model_type:
        yield "model_type", (config.get("model_type"), "qwen3")


def _second_values(case: Case) -> Iterator[tuple[str, Any]]:
    """Second places for a field that hold another value than the one that the config means."""
    config = case.require_config()
    matter = (each for each in FIELDS.values() if each.rating != "none")
    meant = {path: jsonable(config.spec.get(each.name)) for each in matter for path in each.read}
    meant[VLLM_TAPS] = [tap + 1 for tap in config.spec.target_layer_ids or ()]
    for path, value in meant.items():
        stated = config.get(path)
        if None not in (stated, value) and not isinstance(stated, dict) and not same(stated, value):
            # A name of its own, so that it is not taken for the field that the config means.
            yield f"{path} (top level)" if path in FIELDS else path, stated


def _rating(name: str, a: Description, b: Description) -> tuple[Impact, str]:
    for label, side in (("A", a), ("B", b)):
        if fault := side.unloadable.get(name):
            return "breaks", f"in {label}: {fault.removesuffix('.')}"
    if name == "target_layer_ids" and a.values["num_taps"] != b.values["num_taps"]:
        return "breaks", "the number of taps fixes the shape of fc"
    return _RATINGS[name]


def _unequal(a: dict[str, Any], b: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    return [(key, a.get(key), b.get(key)) for key in a | b if not same(a.get(key), b.get(key))]
