"""Noticing a drafter that computes NaN or infinity, which otherwise only looks dead."""

from __future__ import annotations

from torch import Tensor

from dflash_forge.core.findings import Finding, error


class FiniteCheck:
    """The answer stays on the drafter's device until it is asked for, so no loop waits for it."""

    def __init__(self) -> None:
        self._finite: Tensor | bool = True

    def see(self, values: Tensor) -> None:
        self._finite = values.isfinite().all() & self._finite

    @property
    def findings(self) -> list[Finding]:
        if self._finite:
            return []
        return [
            error(
                "drafter-not-finite",
                "The drafter's output holds NaN or infinity, so those drafts mean nothing.",
                "Look for damaged weights with `dflash-forge inspect --scan`. If there are none, "
                "check the config's scales and norm epsilon.",
            )
        ]
