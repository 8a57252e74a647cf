# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.engines.launch.line import line_target as line_target
from dflash_forge.engines.launch.line import release_of as release_of
from dflash_forge.engines.launch.line import served_drafter as served_drafter
