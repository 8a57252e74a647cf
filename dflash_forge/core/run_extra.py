"""Whether models can be run. This module itself needs nothing of the `run` extra."""

from __future__ import annotations

from dflash_forge.core.extra import REQUIREMENTS, require_packages


def require_run_extra() -> None:
    require_packages(REQUIREMENTS, "Running models")
