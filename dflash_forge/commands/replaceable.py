# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.config_file import _is_drafter as _is_drafter
from dflash_forge.drafters.config_file import _is_drafter_config as _is_drafter_config
from dflash_forge.drafters.config_file import CONFIG as CONFIG
__all__ = ['_is_drafter', '_is_drafter_config', 'CONFIG']


import re
from dflash_forge.core import files, writing
def _is_markdown_report(path) -> bool:
    with files.open_binary(path) as stream:
        return re.match(rb"# dflash-forge \S+ report\r?\n", stream.read(64)) is not None


MARKDOWN_REPORT = writing.FileKind("a report of dflash-forge", _is_markdown_report)
