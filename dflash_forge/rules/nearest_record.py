"""The record that a drafter is compared with, where the user names none."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from dflash_forge.core.advice import forge_command, shell_path
from dflash_forge.core.findings import ForgeError
from dflash_forge.drafters.reference import Reference, all_references
from dflash_forge.drafters.registry import TABLE, variant_named
from dflash_forge.rules.case import Case
from dflash_forge.rules.differences import Side, compare_fields
from dflash_forge.rules.records import is_for_target, why_another
from dflash_forge.targets.facts import is_padded_size

_OF_TARGET = ("hidden_size", "vocab_size", "num_target_layers")
_OF_HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")
_OF_VARIANT = tuple(name for name in TABLE.fixed_by("shape") if name in TABLE.variant_fields)
# A drafter's own sizes, in groups that one slip gets wrong together.
_OWN_SIZES = (
    *(("num_hidden_layers",), ("intermediate_size",), ("draft_vocab_size",)),
    *(_OF_HEADS, _OF_VARIANT),
)
_OF_LAYERS = ("num_hidden_layers", *_OF_HEADS, "intermediate_size")
_TELLING = ("variant", *_OF_TARGET, *_OF_LAYERS, "num_taps")
_COMPARED = (*_TELLING, "draft_vocab_size", *_OF_VARIANT)
# Where a value is out of its bounds, the bound may be what is wrong.
_BOUNDS = {
    "mask_token_id": "vocab_size",
    **dict.fromkeys(("target_layer_ids", "num_target_layers"), "num_target_layers"),
}


class Nearest(NamedTuple):
    reference: Reference
    because: str
    why_another: str | None  # why the drafter is known not to be this one, and so is free to differ


class _Likeness(NamedTuple):
    """Of a drafter and one record of its variant."""

    reference: Reference
    is_for_target: bool | None
    agreeing: list[str]
    differing: list[str]

    @property
    def slips(self) -> int:
        return sum(any(name in self.differing for name in group) for group in _OWN_SIZES)

    @property
    def distance(self) -> int:
        return self.slips + ("num_taps" in self.differing)

    @property
    def is_complete(self) -> bool:
        """Whether both sides know the sizes. A record may be of a few values only."""
        return {"hidden_size", *_OF_HEADS} <= {*self.agreeing, *self.differing}

    @property
    def has_same_shape(self) -> bool:
        return self.is_complete and "hidden_size" in self.agreeing and not self.distance

    @property
    def is_related(self) -> bool:
        """Where no name says so, only a near twin shows that the record is for this target."""
        if self.reference.origin != "published" and not self.has_same_shape:
            return False  # a recipe for other weights
        if self.is_for_target is not None:
            return self.is_for_target
        if any(name in self.differing for name in _OF_TARGET):
            return False
        shared = [name for name in _OF_TARGET if name in self.agreeing]
        return self.has_same_shape or (len(shared) > 1 and self.distance <= int(self.is_complete))


def nearest_record(drafter: Side, case: Case) -> Nearest:
    """Among those of its variant for its target. `case` has any weights beside the config."""
    ours = _trusted_values(drafter, case)
    alike = [
        _likeness(ours, case, reference)
        for reference in all_references()
        if reference.origin != "user-checkpoint"
        and ours.get("variant") in (None, variant_named(reference.variant).family)
    ]
    related = sorted((each for each in alike if each.is_related), key=lambda e: _rank(drafter, e))
    if not related:
        raise _not_on_record(drafter.name, case, ours.get("variant"), alike)
    best, *others = related
    reference = best.reference
    reasons = [f"it is for the recorded target, {reference.target}"] if best.is_for_target else []
    reasons.append(f"it has the same {', '.join(best.agreeing) or 'nothing'}")
    if best.differing:
        reasons.append(f"it differs in {', '.join(best.differing)}")
    elif twins := [each.reference.name for each in others if each.has_same_shape]:
        reasons.append(f"so does {', '.join(twins)}")
    if not best.is_for_target:
        reasons.append("it was matched by sizes alone")
    return Nearest(reference, "; ".join(reasons), _why_another(case, best))


def _trusted_values(drafter: Side, case: Case) -> dict[str, Any]:
    """The weights' sizes before the config's, and nothing of the target that may be a mistake."""
    doubted = {name for name in _OF_TARGET if drafter.is_defaulted(name)}
    doubted |= {_BOUNDS[name] for name in drafter.unloadable if name in _BOUNDS}
    if case.config and case.is_copied:
        doubted |= set(_OF_TARGET)
    values = {name: value for name, value in _values(drafter).items() if name not in doubted}
    weights = Side("", Case(replace(case.drafter, config=None)))
    return values | weights.values if case.geometry else values


def _values(side: Side) -> dict[str, Any]:
    """A record of part of a config may lack sizes that its target has."""
    own = side.reference.own_target if side.reference else None
    sizes = (own.hidden_size, own.vocab_size, own.num_hidden_layers) if own else ()
    known = {k: v for k, v in side.values.items() if v is not None or k == "draft_vocab_size"}
    return dict(zip(_OF_TARGET, sizes, strict=False)) | known


def _likeness(ours: dict[str, Any], case: Case, reference: Reference) -> _Likeness:
    theirs = _values(Side(reference.name, reference=reference))
    shared = [name for name in _COMPARED if name in ours and name in theirs]
    differing = [name for name in shared if ours[name] != theirs[name]]
    if "vocab_size" in differing and is_padded_size(theirs["vocab_size"], ours["vocab_size"]):
        differing.remove("vocab_size")
    agreeing = [name for name in shared if name in _TELLING and name not in differing]
    return _Likeness(reference, is_for_target(case, reference), agreeing, differing)


def _rank(drafter: Side, likeness: _Likeness) -> tuple[int, ...]:
    reference = likeness.reference
    rows = compare_fields(drafter, Side(reference.name, reference=reference))
    count = sum(row.impact != "none" for row in rows)
    return (
        not likeness.is_for_target,
        likeness.distance + (not likeness.is_complete),
        not likeness.is_complete,
        count > 0,  # a replaced revision wins only where it fits without a difference
        reference.origin != "published" or reference.name.endswith("@old"),
        -len(likeness.agreeing),
        count,
    )


def _why_another(case: Case, likeness: _Likeness) -> str | None:
    config = case.config
    if config and case.geometry not in (None, config.claimed_anatomy.geometry):
        return None  # the config does not even fit its own weights
    if why := why_another(case, likeness.reference):
        return why
    has_other_taps = "num_taps" in likeness.differing
    if case.geometry or (config and config.note.assumed):  # infer-config reads sizes from weights
        return "has weights of another shape" if likeness.slips or has_other_taps else None
    is_from_other_trainer = bool(config and config.layout != likeness.reference.layout)
    if likeness.slips > (0 if is_from_other_trainer else 1):
        return "states other sizes (validate checks them against the weights)"
    if has_other_taps:
        return "lists another number of taps (validate checks it against the weights)"
    return None


def _not_on_record(
    name: str, case: Case, variant: str | None, alike: list[_Likeness]
) -> ForgeError:
    target, source = case.next_steps.target, shell_path(name)
    is_named = any(each.is_for_target is not None for each in alike)
    which = f"for {target}" if is_named else "with its sizes, vocabulary and target depth"
    fix = f"Compare it with its target: `{forge_command('diff', source, target or 'TARGET')}`"
    if twin := next((each.reference.name for each in alike if each.has_same_shape), None):
        fix += f"; or with another drafter of its shape: `{forge_command('diff', source, twin)}`"
    return ForgeError(
        "reference-not-found",
        f"There is no record to compare {name} with: it is {variant_named(variant).title}, and "
        f"no published one {which} is on record.",
        fix,
    )
