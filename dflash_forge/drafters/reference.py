"""The published drafters in `reference_configs`, and which of them some weights could be."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy, Geometry
from dflash_forge.config.model import StatedConfig
from dflash_forge.core.files import bundled_records
from dflash_forge.drafters.registry import TABLE
from dflash_forge.targets.facts import TargetFacts, bundled_target


@dataclass(frozen=True)
class CardFigures:
    """Acceptance lengths that a publisher measured under one set of settings."""

    source: str
    engine: str
    counted: str | None  # how one reply's length was; None unless they are means over replies
    settings: dict[str, Any]  # a missing name was not stated; None is known to be unset
    lengths: dict[str, float]  # by suite


@dataclass(frozen=True)
class Reference:
    name: str  # the hub id, with @old for a revision that was replaced
    variant: str
    origin: str  # "published", "training" or "user-checkpoint"
    target: str | None
    revision: str | None
    layout: str
    whole: bool  # the whole config was seen
    source: str
    # By flat name. A missing name is unknown; None is known to be unset.
    values: dict[str, Any]
    note: str = ""
    trained_with_thinking: bool | None = None
    cards: tuple[CardFigures, ...] = ()

    @property
    def stated(self) -> StatedConfig:
        return TABLE.stated(self.variant, **self.values)

    @property
    def geometry(self) -> Geometry | None:
        """None unless every part of it is known."""
        sizes = {**self.values, "num_taps": len(self.values.get("target_layer_ids") or ())}
        parts = [sizes.get(part.name) or 0 for part in fields(Geometry)]
        return Geometry(*parts) if all(parts) else None

    @property
    def own_target(self) -> TargetFacts | None:
        bundled = bundled_target(self.target)
        return bundled.facts if bundled else None

    @property
    def vocabulary(self) -> int | None:
        return own.vocab_size if (own := self.own_target) else self.values.get("vocab_size")

    @property
    def depth(self) -> int | None:
        """Of its target."""
        own = self.own_target
        return own.num_hidden_layers if own else self.values.get("num_target_layers")


@cache
def all_references() -> tuple[Reference, ...]:
    return tuple(map(_reference, bundled_records("drafters")))


def find_reference(name: str) -> Reference | None:
    """By hub id, or by the part after the slash, where a published drafter comes first."""
    wanted = name.lower().replace("--", "/")
    for reference in sorted(all_references(), key=lambda r: r.origin != "published"):
        if wanted in (reference.name.lower(), reference.name.lower().rpartition("/")[2]):
            return reference
    return None


def _reference(record: dict[str, Any]) -> Reference:
    values = {k: tuple(v) if isinstance(v, list) else v for k, v in record["values"].items()}
    details = {key: value for key, value in record.items() if key not in ("version", "values")}
    details["cards"] = tuple(CardFigures(**each) for each in record.get("cards", ()))
    return Reference(**details, values=values)


@dataclass(frozen=True)
class Matches:
    """Each list has its best candidate first."""

    exact: tuple[Reference, ...] = ()  # published, with this variant, geometry and target
    lookalike: tuple[Reference, ...] = ()  # the same, but for a target that only looks like it
    family: tuple[Reference, ...] = ()  # any drafter whose target has the same tokenizer


def matching(
    anatomy: Anatomy, target: TargetFacts, references: Iterable[Reference] | None = None
) -> Matches:
    # A user's checkpoint is on record for its layout; its values were never shown to work.
    usable = [
        reference
        for reference in (all_references() if references is None else references)
        if reference.origin != "user-checkpoint"
    ]
    usable.sort(key=lambda reference: _distance(reference, target))
    fitting = [r for r in usable if same_shape(r, anatomy) and _target_fits(r, target)]
    exact = [r for r in fitting if r.origin == "published" and _same_target(r, target)]
    return Matches(
        tuple(exact),
        tuple(reference for reference in fitting if reference not in exact),
        tuple(reference for reference in usable if _same_family(reference, target)),
    )


def same_shape(reference: Reference, anatomy: Anatomy) -> bool:
    if reference.variant != anatomy.variant or reference.geometry is None:
        return False
    details = {"attention_bias": anatomy.attention_bias, **anatomy.variant_shapes}
    return (
        reference.geometry == anatomy.geometry
        and reference.values.get("draft_vocab_size") == anatomy.draft_vocab_size
        and all(reference.values.get(name) in (None, value) for name, value in details.items())
    )


def _same_target(reference: Reference, target: TargetFacts) -> bool:
    return target.hub_id is not None and target.hub_id.lower() == (reference.target or "").lower()


def _target_fits(reference: Reference, target: TargetFacts) -> bool:
    vocabulary = reference.vocabulary
    if vocabulary is None and _same_target(reference, target):
        vocabulary = target.vocab_size
    return (reference.depth, vocabulary) == (target.num_hidden_layers, target.vocab_size)


def _same_family(reference: Reference, target: TargetFacts) -> bool:
    """Unrelated tokenizers share round sizes such as 131072, so size alone is not enough."""
    if reference.vocabulary != target.vocab_size:
        return False
    own = reference.own_target
    eos = reference.values.get("eos_token_id")
    stops = {*(eos if isinstance(eos, tuple) else (eos,)), *(own.eos_token_ids if own else ())}
    return (
        _same_target(reference, target)
        # Many unrelated tokenizers end text with id 1 or 2.
        or any(stop > 1000 for stop in stops.intersection(target.eos_token_ids))
        or (own is not None and _stem(own.model_type) == _stem(target.model_type) != "")
    )


def _stem(model_type: str | None) -> str:
    return re.split(r"[^a-z]", model_type or "")[0]


def _distance(reference: Reference, target: TargetFacts) -> tuple[int, ...]:
    own = reference.own_target
    differing = sum(
        own is None or getattr(own, fact.name) != getattr(target, fact.name)
        for fact in fields(TargetFacts)
    )
    return (
        not _same_target(reference, target),
        reference.origin != "published",
        differing,
        reference.name.endswith("@old"),
    )
