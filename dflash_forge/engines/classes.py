# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.engines.faults import ABSENT as ABSENT
from dflash_forge.engines.faults import CAPTURES as CAPTURES
from dflash_forge.engines.faults import PRESENT as PRESENT
