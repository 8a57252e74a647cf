"""The recorded drafter that a config or a checkpoint is most like."""

from __future__ import annotations

from dataclasses import dataclass

from dflash_forge.commands.diff.described import Described, describe_reference
from dflash_forge.commands.diff.fields import compare_fields
from dflash_forge.config.compare import same
from dflash_forge.references.records import Reference, all_references

# Hidden size, vocabulary and depth name the target, so they count for more than the rest.
_WEIGHTS = {
    "variant": 3,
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
            not (self.for_target and "variant" in self.agreeing),
            len(self.agreeing) < len(_WEIGHTS) / 2,
            sum(_WEIGHTS[name] for name in self.disagreeing),
            self.differences > 0,
            reference.origin != "published" or reference.name.endswith("@old"),
            -len(self.agreeing),
            self.differences,
        )


def nearest_reference(drafter: Described, target: str | None) -> tuple[Reference, str]:
    """The reference, and why that one. `target` is the hub id that the config records."""
    best, *others = sorted(
        (
            _candidate(reference, drafter, target)
            for reference in all_references()
            if reference.origin != "user-checkpoint"
        ),
        key=lambda candidate: candidate.rank,
    )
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
