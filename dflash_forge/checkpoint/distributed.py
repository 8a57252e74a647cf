# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.checkpoint.pickles import _LARGEST_SETTING as _LARGEST_SETTING
from dflash_forge.checkpoint.pickles import _Span as _Span
from dflash_forge.checkpoint.pickles import _Chunked as _Chunked
from dflash_forge.checkpoint.pickles import read_distributed as read_distributed
from dflash_forge.checkpoint.pickles import _counts as _counts
from dflash_forge.checkpoint.pickles import _tensor as _tensor
from dflash_forge.checkpoint.pickles import _as_torch_archive as _as_torch_archive
from dflash_forge.checkpoint.pickles import _in_protocol_2 as _in_protocol_2
from dflash_forge.checkpoint.pickles import _text as _text
__all__ = ['_LARGEST_SETTING', '_Span', '_Chunked', 'read_distributed', '_counts', '_tensor', '_as_torch_archive', '_in_protocol_2', '_text']
