"""The bars that --min-acceptance and --fail-on-loss set."""

from __future__ import annotations

import math

from dflash_forge.core.findings import Finding, ForgeError, error
from dflash_forge.measure.statistics import PairedDifference


def check_minimum(least: float | None) -> None:
    if least is not None and not 1 <= least < math.inf:
        fix = "Give an acceptance length, which is 1 or more, not a rate."
        raise ForgeError("option-invalid", f"Cannot use --min-acceptance {least:g}.", fix)


def below_minimum(name: str, length: float, least: float | None) -> list[Finding]:
    if least is None or length >= least:
        return []
    message = (
        f"{name} reaches an acceptance length of {length:.2f}, below the minimum of {least:g}."
    )
    return [error("acceptance-too-low", message, "Use another checkpoint, or a lower minimum.")]


def loss_against(name: str, first: str, gap: PairedDifference) -> list[Finding]:
    low, high = gap.interval
    if high >= 0:
        return []
    message = f"{name} is behind {first} by {-gap.value:.2f} (95%: {-high:.2f} to {-low:.2f})."
    return [error("loses-to-first", message, f"Keep {first}.")]
