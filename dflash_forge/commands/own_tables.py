# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.own_tables import _TABLES as _TABLES
from dflash_forge.drafters.own_tables import _GGUF_HEAD as _GGUF_HEAD
from dflash_forge.drafters.own_tables import _CannotTellError as _CannotTellError
from dflash_forge.drafters.own_tables import with_tables_compared as with_tables_compared
from dflash_forge.drafters.own_tables import _copied as _copied
from dflash_forge.drafters.own_tables import _trained as _trained
from dflash_forge.drafters.own_tables import _pair as _pair
from dflash_forge.drafters.own_tables import _local_weights as _local_weights
from dflash_forge.drafters.own_tables import _target_table as _target_table
from dflash_forge.drafters.own_tables import _is_tied as _is_tied
__all__ = ['_TABLES', '_GGUF_HEAD', '_CannotTellError', 'with_tables_compared', '_copied', '_trained', '_pair', '_local_weights', '_target_table', '_is_tied']
