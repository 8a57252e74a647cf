# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.engines.launch.line import _LONGEST as _LONGEST
from dflash_forge.engines.launch.line import _FLAG as _FLAG
from dflash_forge.engines.launch.line import _SHELL_OPTION as _SHELL_OPTION
from dflash_forge.engines.launch.line import _BYSTANDERS as _BYSTANDERS
from dflash_forge.engines.launch.line import Option as Option
from dflash_forge.engines.launch.line import LaunchLine as LaunchLine
from dflash_forge.engines.launch.line import Outer as Outer
from dflash_forge.engines.launch.line import read_launch_line as read_launch_line
from dflash_forge.engines.launch.line import _environment as _environment
from dflash_forge.engines.launch.line import _servers as _servers
from dflash_forge.engines.launch.line import _servers_inside as _servers_inside
from dflash_forge.engines.launch.line import _programs as _programs
from dflash_forge.engines.launch.line import _options as _options
__all__ = ['_LONGEST', '_FLAG', '_SHELL_OPTION', '_BYSTANDERS', 'Option', 'LaunchLine', 'Outer', 'read_launch_line', '_environment', '_servers', '_servers_inside', '_programs', '_options']
