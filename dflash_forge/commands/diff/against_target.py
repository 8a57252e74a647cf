"""A drafter beside its target: what must match, apart from what is the drafter's own."""

from __future__ import annotations

from dflash_forge.commands.diff.described import Described
from dflash_forge.commands.diff.difference import Difference
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.padding import lacks_only_padding

_OWN_HEADS = "free: a drafter's heads are its own"
_USUALLY_SAME = "free, though most drafters copy the target's"
_FREE = {
    "num_hidden_layers": "free: a drafter is meant to be shallow",
    "num_attention_heads": _OWN_HEADS,
    "num_key_value_heads": _OWN_HEADS,
    "head_dim": _OWN_HEADS,
    "intermediate_size": "free: a drafter's MLP is its own",
    "rope_theta": _USUALLY_SAME,
    "rms_norm_eps": _USUALLY_SAME,
    "partial_rotary_factor": "free: drafters do not inherit it",
}


def must_match(drafter: Described, target: TargetFacts) -> list[Difference]:
    """One row for each requirement, drafter first. Its impact is `none` where it is met."""
    values, depth, rows = drafter.values, target.num_hidden_layers, target.vocab_size
    width = values.get("target_hidden_size") or values.get("hidden_size")
    vocabulary, stated_depth = values.get("vocab_size"), values.get("num_target_layers")
    taps, mask = values.get("target_layer_ids"), values.get("mask_token_id")
    is_covered = vocabulary == rows or lacks_only_padding(vocabulary or 0, target)
    requirements = (
        ("hidden_size", width, target.hidden_size, width == target.hidden_size,
         "the drafter reads the target's hidden states"),
        ("vocab_size", vocabulary, rows, is_covered,
         "the drafter uses the target's embedding and head, all but their padding"),
        ("num_target_layers", stated_depth, depth, stated_depth == depth,
         "it is the target's depth"),
        ("target_layer_ids", taps, f"0 to {depth - 1}", all(-1 <= t < depth for t in taps or ()),
         "each tap is a layer of the target"),
        ("mask_token_id", mask, f"0 to {rows - 1}", 0 <= (mask or 0) < rows,
         "the mask is a row of the target's embedding"),
    )  # fmt: skip
    return [
        Difference(name, ours, theirs, "none" if met else "breaks", reason)
        for name, ours, theirs, met, reason in requirements
        if ours is not None
    ]


def free_differences(drafter: Described, target: TargetFacts) -> list[Difference]:
    pairs = {name: (drafter.values.get(name), getattr(target, name)) for name in _FREE}
    return [
        Difference(name, ours, theirs, "none", _FREE[name])
        for name, (ours, theirs) in pairs.items()
        if None not in (ours, theirs) and ours != theirs
    ]
