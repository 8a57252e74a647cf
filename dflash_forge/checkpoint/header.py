# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.checkpoint.safetensors import DTYPE_BITS as DTYPE_BITS
from dflash_forge.checkpoint.safetensors import FIRST_READ as FIRST_READ
from dflash_forge.checkpoint.safetensors import _LENGTH_BYTES as _LENGTH_BYTES
from dflash_forge.checkpoint.safetensors import _ONCE_ONLY as _ONCE_ONLY
from dflash_forge.checkpoint.safetensors import _PICKLE_STARTS as _PICKLE_STARTS
from dflash_forge.checkpoint.safetensors import parse_header as parse_header
from dflash_forge.checkpoint.safetensors import write_header as write_header
from dflash_forge.checkpoint.safetensors import is_pickle as is_pickle
from dflash_forge.checkpoint.safetensors import _header_length as _header_length
from dflash_forge.checkpoint.safetensors import _parse_entries as _parse_entries
from dflash_forge.checkpoint.safetensors import _metadata as _metadata
from dflash_forge.checkpoint.safetensors import _fields as _fields
from dflash_forge.checkpoint.safetensors import _tensor as _tensor
from dflash_forge.checkpoint.safetensors import _check_layout as _check_layout
__all__ = ['DTYPE_BITS', 'FIRST_READ', '_LENGTH_BYTES', '_ONCE_ONLY', '_PICKLE_STARTS', 'parse_header', 'write_header', 'is_pickle', '_header_length', '_parse_entries', '_metadata', '_fields', '_tensor', '_check_layout']


def read_file_header(path):  # now safetensors.read_safetensors, whose .tensors is a dict
    from dataclasses import replace
    from dflash_forge.checkpoint.safetensors import read_safetensors

    read = read_safetensors(path)
    return replace(read, tensors=list(read.tensors.values()))
