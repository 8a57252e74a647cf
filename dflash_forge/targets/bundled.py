# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.facts import BundledTarget as BundledTarget
from dflash_forge.targets.facts import bundled_targets as bundled_targets
from dflash_forge.targets.facts import bundled_target as bundled_target
from dflash_forge.targets.facts import fitting_targets as fitting_targets
from dflash_forge.targets.facts import _tokens as _tokens

__all__ = ["BundledTarget", "bundled_targets", "bundled_target", "fitting_targets", "_tokens"]
