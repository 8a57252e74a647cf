"""The name under which a config records its target."""

from __future__ import annotations

import re
from pathlib import Path

from dflash_forge.core import hub
from dflash_forge.targets.facts import TargetFacts

_QUANTIZED = re.compile(
    r"[-_.](awq|gptq|gguf|mlx|bnb|ud|quantized|bf16|f16|(nv|mx)?fp\d+|int\d|\d-?bit|w\da\d+|i?q\d)"
    r"([-_.].*)?$"
)


def public_name(target: TargetFacts) -> str:
    """The hub id of a local copy, where that is certain."""
    is_copy = target.origin == "local" and target.adapter is None
    return target.hub_id if is_copy and target.hub_id else target.name


def hub_name(target: TargetFacts) -> str | None:
    """The name that other machines know it by, without a revision. Of an adapter, its base's."""
    place = hub.locate(target.adapter.base if target.adapter else public_name(target))
    return place.id if isinstance(place, hub.Repo) else None


def goes_by(target: TargetFacts, name: str) -> bool:
    """A folder or a quantized model counts as a copy of the model that it is named after."""
    own = filter(None, (target.name, target.hub_id, target.base_model))
    return _model_name(name) in map(_model_name, own)


def _model_name(name: str) -> str:
    """Without its owner, its folder, its revision or its quantization."""
    last = Path(name.removesuffix("/config.json")).name
    return _QUANTIZED.sub("", re.sub(r"^.*--|@.*$", "", last).lower())
