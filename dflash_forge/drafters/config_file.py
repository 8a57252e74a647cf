# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.drafter import CONFIG_NAME as CONFIG_NAME
from dflash_forge.drafters.drafter import ConfigFile as ConfigFile
from dflash_forge.drafters.drafter import find_config as find_config
from dflash_forge.drafters.drafter import require_config as require_config
from dflash_forge.drafters.drafter import config_in as config_in
from dflash_forge.drafters.drafter import defaults_used as defaults_used
from dflash_forge.drafters.new_config import CONFIG as CONFIG
__all__ = ['CONFIG_NAME', 'ConfigFile', 'find_config', 'require_config', 'config_in', 'defaults_used', 'CONFIG']
