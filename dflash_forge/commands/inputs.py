# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.config_file import CONFIG_NAME as CONFIG_NAME
from dflash_forge.drafters.config_file import _BESIDE_A_TARGETS as _BESIDE_A_TARGETS
from dflash_forge.drafters.config_file import CONFIG_NAMES as CONFIG_NAMES
from dflash_forge.drafters.config_file import ConfigFile as ConfigFile
from dflash_forge.drafters.config_file import find_config as find_config
from dflash_forge.drafters.config_file import config_in as config_in
from dflash_forge.drafters.config_file import require_config as require_config
from dflash_forge.drafters.config_file import defaults_used as defaults_used
from dflash_forge.drafters.drafter import require_local as require_local
from dflash_forge.drafters.config_file import _hub_config as _hub_config
__all__ = ['CONFIG_NAME', '_BESIDE_A_TARGETS', 'CONFIG_NAMES', 'ConfigFile', 'find_config', 'config_in', 'require_config', 'defaults_used', 'require_local', '_hub_config']


def embedded_config(checkpoint):
    from dflash_forge.drafters.config_file import find_config
    """A GGUF file is its own config, also when only its folder was named."""
    return find_config(checkpoint.files[0]) if checkpoint.format == "gguf" else None


def require_target(given, config):
    from dflash_forge.core.findings import ForgeError
    from dflash_forge import targets
    from dflash_forge.targets.load import load_target
    """The target that the user named, or else the one that the config records."""
    source = config.recorded_target if given is None and config else given
    if source is None:
        where = f", and {config.origin} records none" if config else ""
        raise ForgeError(
            "target-not-given",
            f"No target was given{where}.",
            "Pass --target with the hub id or folder of the model that the drafter serves.",
        )
    return load_target(source)


