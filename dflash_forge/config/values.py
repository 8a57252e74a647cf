# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.config.kinds import ACTIVATIONS as ACTIVATIONS
from dflash_forge.config.kinds import SERVER_ACTIVATIONS as SERVER_ACTIVATIONS
from dflash_forge.config.kinds import _DTYPES as _DTYPES
from dflash_forge.config.kinds import _DTYPE_SLIPS as _DTYPE_SLIPS
from dflash_forge.config.kinds import Kind as Kind
from dflash_forge.config.kinds import choices as choices
from dflash_forge.config.kinds import _number as _number
from dflash_forge.config.kinds import _integer as _integer
from dflash_forge.config.kinds import _flag as _flag
from dflash_forge.config.kinds import _only as _only
from dflash_forge.config.kinds import _each as _each
from dflash_forge.config.kinds import _token_ids as _token_ids
from dflash_forge.config.kinds import _dtype as _dtype
from dflash_forge.config.kinds import _ID as _ID
from dflash_forge.config.kinds import COUNT as COUNT
from dflash_forge.config.kinds import DEPTH as DEPTH
from dflash_forge.config.kinds import ID as ID
from dflash_forge.config.kinds import IDS as IDS
from dflash_forge.config.kinds import TOKEN_IDS as TOKEN_IDS
from dflash_forge.config.kinds import NUMBER as NUMBER
from dflash_forge.config.kinds import FRACTION as FRACTION
from dflash_forge.config.kinds import EPSILON as EPSILON
from dflash_forge.config.kinds import THETA as THETA
from dflash_forge.config.kinds import FLAG as FLAG
from dflash_forge.config.kinds import TEXT as TEXT
from dflash_forge.config.kinds import ACTIVATION as ACTIVATION
from dflash_forge.config.kinds import DTYPE as DTYPE
from dflash_forge.config.kinds import TEXTS as TEXTS
from dflash_forge.config.kinds import OBJECT as OBJECT
__all__ = ['ACTIVATIONS', 'SERVER_ACTIVATIONS', '_DTYPES', '_DTYPE_SLIPS', 'Kind', 'choices', '_number', '_integer', '_flag', '_only', '_each', '_token_ids', '_dtype', '_ID', 'COUNT', 'DEPTH', 'ID', 'IDS', 'TOKEN_IDS', 'NUMBER', 'FRACTION', 'EPSILON', 'THETA', 'FLAG', 'TEXT', 'ACTIVATION', 'DTYPE', 'TEXTS', 'OBJECT']
