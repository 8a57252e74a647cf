# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.new_config import _REMOTE_MODULE as _REMOTE_MODULE
from dflash_forge.drafters.new_config import _EXPORT_RENAMES as _EXPORT_RENAMES
from dflash_forge.drafters.new_config import assumed_names as assumed_names
from dflash_forge.drafters.new_config import what_is_assumed as what_is_assumed
from dflash_forge.drafters.new_config import build_config as build_config
from dflash_forge.drafters.new_config import for_publishing as for_publishing
from dflash_forge.drafters.new_config import _has_module as _has_module
from dflash_forge.drafters.new_config import _has_own_taps as _has_own_taps
from dflash_forge.drafters.new_config import inferred_config as inferred_config
from dflash_forge.drafters.new_config import config_path as config_path
from dflash_forge.drafters.new_config import config_output as config_output
from dflash_forge.drafters.new_config import loading_advice as loading_advice
from dflash_forge.drafters.new_config import _link_command as _link_command
__all__ = ['_REMOTE_MODULE', '_EXPORT_RENAMES', 'assumed_names', 'what_is_assumed', 'build_config', 'for_publishing', '_has_module', '_has_own_taps', 'inferred_config', 'config_path', 'config_output', 'loading_advice', '_link_command']
