# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.checkpoint.names import FORK_ARCHITECTURE as FORK_ARCHITECTURE
from dflash_forge.checkpoint.names import _TO_GGUF as _TO_GGUF
from dflash_forge.checkpoint.names import _ALIASES as _ALIASES
from dflash_forge.checkpoint.names import _FROM_GGUF as _FROM_GGUF
from dflash_forge.checkpoint.names import is_fork_layout as is_fork_layout
from dflash_forge.checkpoint.names import gguf_name as gguf_name
from dflash_forge.checkpoint.names import zlab_name as zlab_name
from dflash_forge.checkpoint.names import _translate as _translate
__all__ = ['FORK_ARCHITECTURE', '_TO_GGUF', '_ALIASES', '_FROM_GGUF', 'is_fork_layout', 'gguf_name', 'zlab_name', '_translate']
