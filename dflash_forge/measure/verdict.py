# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.rules.verdict import Name as Name
from dflash_forge.rules.verdict import CHANCE as CHANCE
from dflash_forge.rules.verdict import DEAD as DEAD
from dflash_forge.rules.verdict import MISCONFIGURED as MISCONFIGURED
from dflash_forge.rules.verdict import PROSE as PROSE
from dflash_forge.rules.verdict import CODE as CODE
from dflash_forge.rules.verdict import STEPS_TO_CONDEMN as STEPS_TO_CONDEMN
from dflash_forge.rules.verdict import STEPS_TO_JUDGE as STEPS_TO_JUDGE
from dflash_forge.rules.verdict import Verdict as Verdict
from dflash_forge.rules.verdict import judge as judge
from dflash_forge.rules.verdict import _figure as _figure
from dflash_forge.rules.verdict import _healthy as _healthy
from dflash_forge.rules.verdict import _broken as _broken
from dflash_forge.rules.verdict import _weak as _weak
from dflash_forge.rules.verdict import _inconclusive as _inconclusive
__all__ = ['Name', 'CHANCE', 'DEAD', 'MISCONFIGURED', 'PROSE', 'CODE', 'STEPS_TO_CONDEMN', 'STEPS_TO_JUDGE', 'Verdict', 'judge', '_figure', '_healthy', '_broken', '_weak', '_inconclusive']
