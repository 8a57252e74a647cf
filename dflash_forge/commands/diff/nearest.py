"""The recorded drafter that a config or a checkpoint is most like."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.commands.diff.described import Described, describe_reference
from dflash_forge.commands.diff.fields import compare_fields
from dflash_forge.commands.diff.sides import Side
from dflash_forge.config.compare import same
from dflash_forge.core.findings import ForgeError
from dflash_forge.drafters.references.records import Reference, all_references
from dflash_forge.drafters.registry import variant_named

# Hidden size, vocabulary and depth name the target, so they count for more than the rest.
_WEIGHTS = {
    "variant": 1,
    "hidden_size": 4,
    "vocab_size": 2,
    "num_target_layers": 2,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 1,
    "intermediate_size": 1,
    "num_taps": 1,
}
_OTHER_SHAPE = "A's weights have another shape"


@dataclass(frozen=True)
class _Candidate:
    reference: Reference
    for_target: bool
    agreeing: tuple[str, ...]
    disagreeing: tuple[str, ...]
    differences: int

    @property
    def rank(self) -> tuple[int, ...]:
        """Lower is nearer. A replaced revision wins only where it fits without a difference."""
        reference = self.reference
        return (
            not self.for_target,
            len(self.agreeing) < len(_WEIGHTS) / 2,
            sum(_WEIGHTS[name] for name in self.disagreeing),
            self.differences > 0,
            reference.origin != "published" or reference.name.endswith("@old"),
            -len(self.agreeing),
            self.differences,
        )


def nearest_reference(drafter: Described, target: str | None) -> tuple[Reference, str]:
    """The reference, and why that one. `target` is the hub id that the config records."""
    variant = drafter.values.get("variant")
    candidates = [
        _candidate(reference, drafter, target)
        for reference in all_references()
        if reference.origin != "user-checkpoint"
        and variant in (None, variant_named(reference.variant).family)
    ]
    if not candidates:
        raise ForgeError(
            "reference-not-found",
            f"This is {variant_named(variant).title}, and none of that kind is on record.",
            "Name a second config or checkpoint to compare it with.",
        )
    best, *others = sorted(candidates, key=lambda candidate: candidate.rank)
    reasons = [f"it is for the recorded target, {best.reference.target}"] if best.for_target else []
    reasons.append(f"it has the same {', '.join(best.agreeing) or 'nothing'}")
    if best.disagreeing:
        reasons.append(f"it differs in {', '.join(best.disagreeing)}")
    elif twins := [
        c.reference.name for c in others if c.agreeing == best.agreeing and not c.disagreeing
    ]:
        reasons.append(f"so does {', '.join(twins)}")
    return best.reference, "; ".join(reasons)


def _candidate(reference: Reference, drafter: Described, target: str | None) -> _Candidate:
    theirs = describe_reference(reference)
    shared = [name for name in _WEIGHTS if drafter.values.get(name) and theirs.values.get(name)]
    agreeing = tuple(name for name in shared if same(drafter.values[name], theirs.values[name]))
    return _Candidate(
        reference,
        target is not None and target.lower() == (reference.target or "").lower(),
        agreeing,
        tuple(name for name in shared if name not in agreeing),
        sum(difference.impact != "none" for difference in compare_fields(drafter, theirs)),
    )


def why_another_drafter(side: Side, reference: Reference) -> str | None:
    """Why the side is known not to be the recorded drafter, so that it is free to differ."""
    theirs = describe_reference(reference).values

    def other_sizes(anatomy: Anatomy | None) -> set[str]:
        own = asdict(anatomy.geometry) if anatomy and anatomy.geometry else {}
        return {name for name, size in own.items() if size and theirs.get(name, size) != size}

    if (inputs := side.examined()) is None:
        return _OTHER_SHAPE if other_sizes(side.anatomy) else None
    claimed = inputs.claimed_anatomy
    if inputs.geometry not in (None, claimed.geometry):
        return None  # the config does not even fit its own weights
    if inputs.note.home_trained:
        return "A is home-trained"
    if inputs.geometry or inputs.note.assumed:  # infer-config takes its sizes from the weights
        return _OTHER_SHAPE if other_sizes(claimed) else None
    return (
        "A lists another number of taps (validate checks it against the weights)"
        if "num_taps" in other_sizes(claimed)
        else None
    )
