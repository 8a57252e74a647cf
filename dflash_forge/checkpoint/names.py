# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.checkpoint.gguf import FORK_ARCHITECTURE as FORK_ARCHITECTURE
from dflash_forge.checkpoint.table import _WRAPPERS as _WRAPPERS
from dflash_forge.checkpoint.table import _PREFIXES as _PREFIXES
from dflash_forge.checkpoint.table import _HELD_DRAFTER as _HELD_DRAFTER
from dflash_forge.checkpoint.table import _LAYER as _LAYER
from dflash_forge.checkpoint.table import _HEADS_WRAPPER as _HEADS_WRAPPER
from dflash_forge.checkpoint.table import _TRAINER_NAMES as _TRAINER_NAMES
from dflash_forge.checkpoint.table import _FLAT_HEAD_NAMES as _FLAT_HEAD_NAMES
from dflash_forge.checkpoint.gguf import _GGUF_MODULES as _GGUF_MODULES
from dflash_forge.checkpoint.gguf import _TO_GGUF as _TO_GGUF
from dflash_forge.checkpoint.gguf import _ALIASES as _ALIASES
from dflash_forge.checkpoint.gguf import _FROM_GGUF as _FROM_GGUF
from dflash_forge.checkpoint.table import by_normal_name as by_normal_name
from dflash_forge.checkpoint.table import trainer_names as trainer_names
from dflash_forge.checkpoint.table import _with_target_marked as _with_target_marked
from dflash_forge.checkpoint.table import _without_trainer_names as _without_trainer_names
from dflash_forge.checkpoint.table import _drafter_prefix as _drafter_prefix
from dflash_forge.checkpoint.gguf import is_fork_layout as is_fork_layout
from dflash_forge.checkpoint.gguf import gguf_name as gguf_name
from dflash_forge.checkpoint.gguf import zlab_name as zlab_name
from dflash_forge.checkpoint.gguf import _translate as _translate
__all__ = ['FORK_ARCHITECTURE', '_WRAPPERS', '_PREFIXES', '_HELD_DRAFTER', '_LAYER', '_HEADS_WRAPPER', '_TRAINER_NAMES', '_FLAT_HEAD_NAMES', '_GGUF_MODULES', '_TO_GGUF', '_ALIASES', '_FROM_GGUF', 'by_normal_name', 'trainer_names', '_with_target_marked', '_without_trainer_names', '_drafter_prefix', 'is_fork_layout', 'gguf_name', 'zlab_name', '_translate']
