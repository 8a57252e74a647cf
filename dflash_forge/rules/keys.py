"""Rules on meaning that no field holds: keys outside the table, and what no key records."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable
from difflib import get_close_matches

from dflash_forge.core.findings import Finding, info, listed, warning
from dflash_forge.drafters.registry import FIELDS, variant_named
from dflash_forge.engines.registry import parse_engine
from dflash_forge.rules.identity import is_fully_known
from dflash_forge.rules.inputs import CheckInputs, Outcomes
from dflash_forge.rules.other_keys import KEY_USES, KeyUse, meaningful_keys


def engine_specific(inputs: CheckInputs) -> Outcomes:
    groups: dict[KeyUse, list[str]] = defaultdict(list)
    for path, value in _keys(inputs).items():
        if path in KEY_USES:
            groups[KEY_USES[path]].append(f"{path} is {json.dumps(value)[:60]}")
    for use, said in groups.items():
        title = parse_engine(use.engine).engine.title
        others = "other engines"
        if inputs.engine not in (None, use.engine):
            others = parse_engine(inputs.engine or "").engine.title
        yield Finding(
            "config-key-engine-specific",
            "info" if inputs.engine == use.engine else "warning",
            f"{listed(said)}. {title} {use.does}; {others} and `dflash-forge smoke` ignore it.",
            f"If the drafter was trained with it, serve with {title}. If not, remove it.",
        )


def unread(inputs: CheckInputs) -> Outcomes:
    """A vendor's own class may read any key, so there the keys are only listed."""
    variant = variant_named(inputs.spec.variant)
    unknown = [path for path in _keys(inputs) if path not in KEY_USES]
    if not is_fully_known(inputs):
        own = [path for path in meaningful_keys(inputs.spec) if path not in KEY_USES]
        classes = " ".join(inputs.get("architectures") or ())[:80]
        rest = f"its own layers and these keys: {listed(own, 8)}" if own else "its own layers"
        title = (
            variant.title if variant.is_dflash else f"a drafter of the kind {inputs.spec.variant}"
        )
        yield info(
            "variant-partly-checked",
            f"This is {title} ({classes}). What it shares with DFlash was checked; "
            f"unchecked are {rest}.",
        )
        unknown = unknown if variant.own_keys and inputs.get("model_type") == "qwen3" else []
    if unknown:
        yield warning(
            "config-key-unread",
            f"{listed(unknown, 8)}: not among the keys that the engines' DFlash loaders are known "
            "to read. What such a key meant in training is lost without an error.",
            " ".join([*_suggestions(unknown), "Remove a key that only describes the training."]),
        )


def _keys(inputs: CheckInputs) -> dict[str, object]:
    own = inputs.spec.variant_keys.own_keys
    keys = meaningful_keys(inputs.spec).items()
    return {path: value for path, value in keys if not path.rpartition(".")[2].startswith(own)}


def _suggestions(paths: Iterable[str]) -> list[str]:
    places = {p.rpartition(".")[2]: f.written[0] for f in FIELDS.values() for p in f.read}
    return [
        f"Is {path} meant to be {places[close[0]]}?"
        for path in list(paths)[:4]
        if (close := get_close_matches(path.rpartition(".")[2][:80], places, n=1, cutoff=0.7))
    ]


def embedding_scale(inputs: CheckInputs) -> Outcomes:
    target = inputs.target
    if not target or inputs.spec.input_embedding_scale is not None:
        return
    if any(
        name.lower().startswith("gemma")
        for name in (target.model_type or "", *target.architectures)
    ):
        yield warning(
            "embedding-scale-unrecorded",
            f"Gemma scales its embeddings by {target.hidden_size**0.5:.3g}, and no key says "
            "whether the drafter was trained on scaled ones. llama.cpp and z-lab's MLX loader "
            "apply the scale; vLLM, SGLang and z-lab's PyTorch loader do not. One of the two "
            "groups gives the drafter the wrong input.",
            inputs.how_to_tell("input_embedding_scale"),
        )


RULES = (engine_specific, unread, embedding_scale)
