"""Whether a drafter can belong to a target at all. Head counts and MLP size are its own affair."""

from __future__ import annotations

from dflash_forge.checkpoint.anatomy import Anatomy, Geometry
from dflash_forge.core.findings import ForgeError
from dflash_forge.drafters.registry import require_supported
from dflash_forge.targets.bundled import fitting_targets
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.padding import lacks_only_padding


def require_fit(
    anatomy: Anatomy, target: TargetFacts, source: str, *, may_be_padded: bool = False
) -> Geometry:
    """The geometry of a DFlash 1 or 2 drafter that fits the target; anything else is refused.

    With `may_be_padded`, the drafter's token tables may lack the target's padding rows.
    """
    require_supported(anatomy, source)
    geometry = anatomy.geometry
    assert geometry
    rows = anatomy.vocab_size or target.vocab_size
    if geometry.hidden_size != target.hidden_size:
        cause = f"hidden size {geometry.hidden_size}, but {target.name} has {target.hidden_size}"
    elif rows != target.vocab_size and not (may_be_padded and lacks_only_padding(rows, target)):
        cause = f"a vocabulary of {anatomy.vocab_size}, but {target.name} has {target.vocab_size}"
    elif (anatomy.draft_vocab_size or 0) > target.vocab_size:
        cause = f"{anatomy.draft_vocab_size} output rows, but {target.name} has {target.vocab_size}"
    elif geometry.num_taps > target.num_hidden_layers:
        cause = f"{geometry.num_taps} taps, but {target.name} has {target.num_hidden_layers} layers"
    else:
        return geometry
    fitting = fitting_targets(geometry.hidden_size, anatomy.vocab_size)
    known = f"; known targets that fit: {', '.join(fitting)}" if fitting else "; no known one fits"
    raise ForgeError(
        "target-mismatch",
        f"{source} has {cause}.",
        f"Pass the model that this drafter was trained for as --target{known}.",
    )
