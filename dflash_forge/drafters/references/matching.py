# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.reference import Matches as Matches
from dflash_forge.drafters.reference import matching as matching
from dflash_forge.drafters.reference import same_shape as same_shape
from dflash_forge.drafters.reference import _same_target as _same_target
from dflash_forge.drafters.reference import _own_target as _own_target
from dflash_forge.drafters.reference import _vocabulary as _vocabulary
from dflash_forge.drafters.reference import _target_fits as _target_fits
from dflash_forge.drafters.reference import _same_family as _same_family
from dflash_forge.drafters.reference import _stem as _stem
from dflash_forge.drafters.reference import _distance as _distance

__all__ = [
    "Matches",
    "matching",
    "same_shape",
    "_same_target",
    "_own_target",
    "_vocabulary",
    "_target_fits",
    "_same_family",
    "_stem",
    "_distance",
]
