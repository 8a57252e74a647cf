"""Products with bfloat16 matrices on a CPU that has no instructions for them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

PIECE = 1 << 21  # values widened at once, few enough to stay in the processor's cache


def has_native_bfloat16() -> bool:
    features = torch.cpu.get_capabilities()
    present = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return present and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def widened_products(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Within it, such a CPU multiplies in float32, while the weights keep half that size."""
    is_emulated = device.type == "cpu" and dtype == torch.bfloat16 and not has_native_bfloat16()
    return _Widening() if is_emulated else nullcontext()


class _Widening(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function is F.linear and not kwargs and args[0].dtype == torch.bfloat16:
            return _linear(*args)
        return function(*args, **kwargs or {})


def _linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    wide, rows = hidden.float(), max(PIECE // weight.shape[1], 1)
    pieces = [F.linear(wide, piece.float()).to(hidden.dtype) for piece in weight.split(rows)]
    product = torch.cat(pieces, dim=-1)
    return product if bias is None else product + bias
