"""For each published drafter, infer its config with its own record removed.

python -m benchmarks.leave_one_out
"""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path

from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.config.provenance import Sourced
from dflash_forge.drafters.inference import infer_fields
from dflash_forge.drafters.reference import Reference, all_references
from dflash_forge.drafters.registry import dissect, variant_named
from dflash_forge.targets.facts import TargetFacts, bundled_target
from tests.support.checkpoints import shapes_of_reference, write_sparse

COLUMNS = {
    "taps": ("target_layer_ids",),
    "mask": ("mask_token_id",),
    "block": ("block_size",),
    "theta": ("rope_theta",),
    "scaling": ("rope_scaling",),
    "eps": ("rms_norm_eps",),
    "layers": ("layer_types", "sliding_window"),
}


@dataclass(frozen=True)
class Trial:
    reference: Reference
    target: TargetFacts
    fields: dict[str, Sourced]

    def verdict(self, names: list[str] | tuple[str, ...]) -> str:
        truth = self.reference.values
        known = [name for name in names if name in truth]
        if not known:
            return "?"
        wrong = [name for name in known if self.fields[name].value != truth[name]]
        if not wrong:
            return "yes"
        return "alt" if truth[wrong[0]] in self.fields[wrong[0]].alternatives else "**no**"

    def row(self) -> list[str]:
        fixed = [name for name, field in self.fields.items() if field.source in ("shape", "target")]
        star = "" if self.target.origin == "bundled" else " †"
        return [self.reference.name + star, *map(self.verdict, [fixed, *COLUMNS.values()])]


def target_of(reference: Reference) -> TargetFacts | None:
    """Where the target's config is not on record, the little that the drafter's says of it."""
    if bundled := bundled_target(reference.target):
        return bundled.facts
    sizes = [reference.values.get(n) for n in ("hidden_size", "num_target_layers", "vocab_size")]
    if not all(sizes):
        return None
    return TargetFacts(reference.target or "unknown", "local", *sizes, hub_id=reference.target)


def trials() -> list[Trial]:
    done = []
    with tempfile.TemporaryDirectory() as folder:
        for reference in all_references():
            # No DSpark or Domino checkpoint is on record, only the configs that they train from.
            has_head = variant_named(reference.variant).has_other_forms
            eligible = variant_named(reference.variant).is_supported and reference.origin == (
                "training" if has_head else "published"
            )
            if not (eligible and reference.geometry and (target := target_of(reference))):
                continue
            path = write_sparse(Path(folder, "model.safetensors"), shapes_of_reference(reference))
            others = [other for other in all_references() if other is not reference]
            inference = infer_fields(dissect(open_checkpoint(path)), target, references=others)
            done.append(Trial(reference, target, inference.fields))
    return done


def markdown(results: list[Trial]) -> str:
    heading = ["drafter", "shape and target", *COLUMNS]
    rows = [trial.row() for trial in results]
    totals = [
        f"{column.count('yes')} of {len(column) - column.count('?')}"
        for column in list(zip(*rows, strict=True))[1:]
    ]
    lines = [heading, ["---"] * len(heading), *rows, ["right, of those known", *totals]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    print(markdown(trials()))
