# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.formats.weight import Rearranged as Rearranged
from dflash_forge.targets.formats.weight import Transposed as Transposed
from dflash_forge.targets.formats.weight import Joined as Joined
from dflash_forge.targets.formats.weight import GateAndUp as GateAndUp
__all__ = ['Rearranged', 'Transposed', 'Joined', 'GateAndUp']
