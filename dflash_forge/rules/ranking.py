"""Findings in the order of how likely each is to be the cause of low acceptance."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from dflash_forge.core.findings import Finding

_SEVERITIES = ("error", "warning", "info")
_DEAD = "With wrong taps nothing fails, and acceptance falls sharply."
_WEAK = "With a wrong value nothing fails, and fewer drafts are accepted."
_MASK = "With a wrong mask nothing fails, and fewer drafts are accepted."
_FAR = "Wrong positions cost acceptance, the more the longer the text."
_UNLOADABLE = "The weights will not load."
_OTHERS = ""  # any other code, such as that of an engine's known fault

# The consequence is empty where the message gives it.
_LIKELIEST_FIRST = {
    "config-of-another-drafter": "",
    "recovered-config-unused": "What it measured has no effect until an engine is given it.",
    "target-mismatch": "No engine can serve this pair.",
    "differs-from-measured": _WEAK,
    "tap-count-mismatch": _UNLOADABLE,
    "tap-out-of-range": "Engines stop at start, or at the first request.",
    **dict.fromkeys(("taps-missing", "taps-other-depth", "taps-shifted", "taps-unsorted"), _DEAD),
    "taps-duplicate": _DEAD,
    **dict.fromkeys(("drafts-from-anchor", "target-not-recorded"), ""),
    "mask-out-of-range": "The embedding has no such row.",
    **dict.fromkeys(("mask-missing", "mask-ordinary-token", "mask-is-pad-or-eos"), _MASK),
    "differs-from-published": _WEAK,
    _OTHERS: "",
    **dict.fromkeys(("shape-mismatch", "head-count-mismatch", "head-dim-mismatch"), _UNLOADABLE),
    **dict.fromkeys(("rope-theta-missing", "rope-theta-lost", "rope-theta-conflict"), _FAR),
    **dict.fromkeys(("rope-theta-unlike-target", "rope-partial"), _FAR),
    **dict.fromkeys(("layer-types-missing", "hidden-act-unusual", "config-conflict"), _WEAK),
    **dict.fromkeys(
        ("block-size-missing", "block-size-conflict"),
        "Drafts past the trained size are seldom accepted.",
    ),
    "num-target-layers-mismatch": "Most often the config, and so its taps, is for another target.",
    **dict.fromkeys(("config-key-unread", "config-key-misplaced", "block-size-one-place"), ""),
    **dict.fromkeys(("engine-not-verified", "schema-violation"), ""),
}
_RANKS = {code: rank for rank, code in enumerate(_LIKELIEST_FIRST)}


def with_consequence(finding: Finding) -> Finding:
    consequence = _LIKELIEST_FIRST.get(finding.code)
    return replace(finding, message=f"{finding.message} {consequence}") if consequence else finding


def ranked(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Errors come first, since nothing can be measured before they are mended."""

    def rank(found: Finding) -> tuple[int, int]:
        return _SEVERITIES.index(found.severity), _RANKS.get(found.code, _RANKS[_OTHERS])

    return tuple(sorted(dict.fromkeys(findings), key=rank))
