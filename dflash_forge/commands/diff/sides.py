# forwarder
# ruff: noqa
# mypy: ignore-errors
import dflash_forge.commands.diff as _d
open_side = _d._open_side
