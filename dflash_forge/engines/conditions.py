"""What a fault's row can ask of a Setup beyond its attributes, in any engine's table."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from dflash_forge.checkpoint.folders import STANDARD_NAMES
from dflash_forge.config.model import FULL
from dflash_forge.core.findings import listed
from dflash_forge.engines.effective import NoValue
from dflash_forge.engines.setup import Setup, finds_tensor

_INDEX = STANDARD_NAMES[1]


def misnamed_files(setup: Setup, files: str, pickles: str = "") -> str:
    """The loader needs a file whose name is like `files`, or for a bare state dict `pickles`."""
    weights = setup.weights
    if not weights or not weights.folder or weights.checkpoint.format == "gguf":
        return ""
    own = [path.name for path in (*weights.checkpoint.files, weights.checkpoint.index) if path]
    pattern = pickles if weights.checkpoint.is_state_dict else files
    is_found = any(re.fullmatch(pattern, name) for name in own)
    return "" if is_found else f"the weights are in {listed(own)}"


def stray_files(setup: Setup) -> str:
    weights = setup.weights
    if not weights or not weights.folder or _INDEX in weights.folder:
        return ""
    others = weights.folder - {path.name for path in weights.checkpoint.files}
    found = [name for name in others if re.fullmatch(r"[^.].*\.safetensors", name)]
    return f"here also {listed(sorted(found))}" if found else ""


def has_stale_index(setup: Setup) -> bool:
    weights = setup.weights
    if not weights or _INDEX not in (weights.folder or ()):
        return False
    return not weights.checkpoint.index or weights.checkpoint.index.name != _INDEX


def misnamed_tensors(setup: Setup, **names: str) -> str:
    if setup.weights and setup.weights.checkpoint.format == "gguf":
        return ""
    if not setup.anatomy or not setup.anatomy.geometry:
        return ""  # another class may have other names
    wrong = [
        tensor.stored_name
        for name, tensor in setup.tensors.items()
        if name not in setup.anatomy.ignored and not finds_tensor(tensor.stored_name, name, **names)
    ]
    return listed(wrong, most=2)


def has_unknown_tensors(setup: Setup) -> bool:
    findings = setup.anatomy.findings if setup.anatomy else ()
    return any(finding.code == "tensor-unknown" for finding in findings)


def homeless_tensors(setup: Setup, parts: Sequence[str], skipped: str = "") -> str | bool:
    """Training-only and unknown tensors, and those with one of `parts` in their name."""
    if not (setup.weights and setup.anatomy):
        return ""
    names = [
        name
        for name in setup.tensors
        if (name in setup.anatomy.ignored or set(parts).intersection(name.split(".")))
        and skipped not in name.split(".")
    ]
    return listed(names) or has_unknown_tensors(setup)


def quantized_layer(setup: Setup, pattern: str = "", scheme: str | None = None) -> str:
    for name, kind in setup.quantized.items():
        if re.search(pattern, name) and scheme in (None, kind):
            return f"{name} is {kind}"
    return ""


def _unused_tables(setup: Setup) -> dict[str, str]:
    if (anatomy := setup.anatomy) is None:
        return {}
    is_read = {
        "embed_tokens": setup.value("has_embed_tokens"),
        "lm_head": setup.value("has_own_lm_head") or anatomy.draft_vocab_size,
    }
    return {
        name: "differs" if name in anatomy.is_copy else "may differ"
        for name in anatomy.own_tables
        if not is_read[name]
    }


def unused_tables(setup: Setup) -> str:
    return " and ".join(f"{name}, which {how}" for name, how in _unused_tables(setup).items())


def unused_tables_pattern(setup: Setup) -> str:
    return "|".join(rf"^{name}\." for name in _unused_tables(setup))


def differing_dtypes(setup: Setup, bfloat16_types: Sequence[str] = ()) -> str:
    """Any dtype but bfloat16 becomes float16, except in targets of these model types."""
    if setup.forced_dtype or not (setup.target and setup.target.dtype):
        return ""
    is_exempt = setup.target_type.startswith(tuple(bfloat16_types))
    target = "bfloat16" if is_exempt and setup.target.dtype != "float16" else setup.target.dtype
    drafter, target = (
        "bfloat16" if stated == "bfloat16" else "float16"
        for stated in (setup.stated.get("dtype"), target)
    )
    return "" if drafter == target else f"{drafter} for the drafter, {target} for the target"


def other_markov_head(setup: Setup) -> str:
    kind = setup.true_value("markov_head_type") if setup.true_value("markov_rank") else None
    use = setup.effective.values.get("markov_head_type")
    is_judged = use and use.value is not NoValue.UNKNOWN
    return f"this one is {kind}" if is_judged and kind not in (None, "vanilla") else ""


def as_full_attention(setup: Setup) -> dict[str, Any]:
    layers = len(setup.value("layer_types"))
    return {"layer_types": [FULL] * layers, "sliding_window": None, "is_causal": [False] * layers}


def taps_last_layer(setup: Setup) -> bool:
    taps = setup.value("target_layer_ids") or ()
    return bool(setup.target and setup.target.num_hidden_layers - 1 in taps)


def taps_minus_one(setup: Setup) -> list[int]:
    return [tap - 1 for tap in setup.value("target_layer_ids") or ()]
