"""A weight that stays packed, or in its file, and is decoded each time that it is used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.targets.formats.weight import Reader, Weight

PRODUCT_ROWS = 256  # of a piece; with these a CPU multiplies at its full rate


class LazyWeight:
    """Stands where a module's parameter stood, so transformers' own forward code runs on it.

    A product is taken piece by piece, and a look-up decodes only the rows or the expert that it
    asks for. Any other use decodes the whole weight.
    """

    def __init__(
        self,
        weight: Weight,
        dtype: torch.dtype,
        device: torch.device,
        held: dict[Stored, Tensor] | None = None,
    ) -> None:
        self._weight, self._held = weight, held or {}
        self.dtype, self.device, self.shape = dtype, device, torch.Size(weight.shape)
        self.is_meta, self.is_cpu = False, device.type == "cpu"

    def decoded(self, rows: Tensor | None = None) -> Tensor:
        return self._weight.read(Reader(self.device, self._held), self.dtype, rows)

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, int) or (isinstance(index, Tensor) and index.dtype == torch.int64):
            rows = torch.as_tensor(index, device=self.device)
            return self.decoded(rows.flatten()).view(*rows.shape, *self.shape[1:])
        return self.decoded()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.decoded(), name)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        def plain(value: Any) -> Any:
            return value.decoded() if isinstance(value, cls) else value

        if function is F.embedding:
            return args[1][args[0]]
        if function is F.linear and not kwargs and isinstance(args[1], cls):
            return args[1]._product(args[0], *args[2:])
        return function(*map(plain, args), **{k: plain(v) for k, v in (kwargs or {}).items()})

    def _product(self, hidden: Tensor, bias: Tensor | None = None) -> Tensor:
        reader = Reader(self.device, self._held)
        if (whole := self._weight.in_place(reader, self.dtype)) is not None:
            return F.linear(hidden, whole, bias)
        # Each piece reads all of `hidden` again, which must not outweigh the piece itself.
        fewest = max(min(hidden.shape[:-1].numel(), PRODUCT_ROWS), 1)
        pieces = self._weight.pieces(reader, fewest_rows=fewest)
        product = torch.cat([F.linear(hidden, piece.to(self.dtype)) for piece in pieces], dim=-1)
        return product if bias is None else product + bias
