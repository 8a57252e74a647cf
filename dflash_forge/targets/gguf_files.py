# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.folder import _PART as _PART
from dflash_forge.targets.folder import _COMPANION as _COMPANION
from dflash_forge.targets.folder import is_gguf as is_gguf
from dflash_forge.targets.folder import choose_gguf as choose_gguf
from dflash_forge.targets.folder import repo_files as repo_files
from dflash_forge.targets.folder import part_names as part_names
from dflash_forge.targets.folder import cached_parts as cached_parts
from dflash_forge.targets.gguf import read_target_gguf as read_target_gguf
from dflash_forge.targets.gguf import _read_part as _read_part
__all__ = ['_PART', '_COMPANION', 'is_gguf', 'choose_gguf', 'repo_files', 'part_names', 'cached_parts', 'read_target_gguf', '_read_part']
