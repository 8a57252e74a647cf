"""Running every rule that does not depend on an engine."""

from __future__ import annotations

from dataclasses import dataclass

from dflash_forge.core.findings import Finding
from dflash_forge.rules import (
    assumed,
    attention,
    heads,
    identity,
    keys,
    loadable,
    mask,
    placement,
    published,
    rope,
    taps,
    target,
    weights,
)
from dflash_forge.rules.edits import Edit
from dflash_forge.rules.inputs import CheckInputs, Rule

RULES: tuple[Rule, ...] = tuple(
    rule
    for module in (
        *(identity, weights, target, taps, mask, rope, attention, placement, published),
        *(heads, loadable, keys, assumed),
    )
    for rule in module.RULES
)


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...]
    repairs: tuple[Edit, ...] = ()  # only those that are certain


def diagnose(inputs: CheckInputs) -> Diagnosis:
    if fatal := identity.wrong_kind(inputs):
        return Diagnosis((fatal,))
    outcomes = [outcome for rule in RULES for outcome in rule(inputs)]
    findings = [outcome for outcome in outcomes if isinstance(outcome, Finding)]
    edits = [outcome for outcome in outcomes if isinstance(outcome, Edit)]
    # The first edit of a key wins: shapes and the target come before the config's own copies.
    repairs: dict[str, Edit] = {}
    for edit in (*edits, *inputs.typed.retyped):
        repairs.setdefault(edit.path, edit)
    findings = loadable.with_refusals([*inputs.typed.findings, *findings], inputs)
    return Diagnosis(tuple(findings), tuple(repairs.values()))
