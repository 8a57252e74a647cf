"""What makes a CPU quick at the small products of decoding, and at bfloat16 that it lacks."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from dflash_forge.core.progress import Progress
from dflash_forge.targets.tensors import resident_pieces

INTERVAL = 0.25  # seconds between looks at the load; the kernel counts CPU time in hundredths
FEW_ROWS = 32
WIDENED_PIECE = 1 << 20  # values, few enough to stay in the processor's cache
FEWEST_WIDENED_ROWS = 256  # of a piece, or the product falls below its full rate


class Threads:
    """Keeps torch to the cores that other processes leave free.

    Every parallel operation ends by waiting for all of torch's threads. On a busy host one of them
    is usually descheduled, and the wait lasts a time slice. A pass over a block has about a
    thousand such operations, while a single token is too small for most of them to be split.
    """

    def __init__(self) -> None:
        self.most = self.fewest = torch.get_num_threads()
        self.last = _times()

    def adjust(self) -> None:
        """Follow the load since the last call. Cheap enough to call after every pass."""
        if time.perf_counter() - self.last[0] < INTERVAL:
            return
        before, self.last = self.last, _times()
        wall, ours, idle = (now - then for now, then in zip(self.last, before, strict=True))
        # A quarter of a core that is taken already costs more than its thread gains.
        count = min(max(int((ours + idle) / wall + 0.25), 1), self.most)
        self.fewest = min(self.fewest, count)
        if count != torch.get_num_threads():
            torch.set_num_threads(count)

    def adjusting(self, progress: Progress) -> Progress:
        """`progress`, with an adjustment at every call."""

        def report(stage: str, done: int, total: int) -> None:
            self.adjust()
            progress(stage, done, total)

        return report


@contextmanager
def spare_threads() -> Iterator[Threads]:
    threads = Threads()
    try:
        yield threads
    finally:
        torch.set_num_threads(threads.most)


def _times() -> tuple[float, float, float]:
    """Seconds on the clock, of this process on any core, and of idling on the cores it may use."""
    cores, process = psutil.cpu_times(percpu=True), psutil.Process()
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(cores))
    idle = sum(
        times.idle + getattr(times, "iowait", 0)
        for index, times in enumerate(cores)
        if index in allowed
    )
    return time.perf_counter(), time.process_time(), idle


def lay_out_for_blocks(model: nn.Module, head: nn.Module | None = None) -> None:
    """Store matrices by column, which multiplies faster. A head is too tall to gain from that."""
    for module in model.modules():
        if type(module) is not nn.Linear or not _is_cpu_float32(module.weight):
            continue
        if module is not head:
            module.weight.data = module.weight.data.t().contiguous().t()
        elif module.bias is None and "forward" not in vars(module):  # accelerate may have its own
            module.forward = partial(head_product, head=module.weight)


def head_product(hidden: Tensor, head: Tensor) -> Tensor:
    """`F.linear`. With the head as the left factor, BLAS streams it instead of repacking it."""
    if not (_is_cpu_float32(head) and 1 < hidden.shape[:-1].numel() <= FEW_ROWS):
        first, *rest = (F.linear(hidden, piece) for piece in resident_pieces(head))
        return torch.cat([first, *rest], dim=-1) if rest else first
    return (head @ hidden.flatten(0, -2).T).T.contiguous().view(*hidden.shape[:-1], -1)


def _is_cpu_float32(weight: Tensor) -> bool:
    return isinstance(weight, Tensor) and weight.is_cpu and weight.dtype == torch.float32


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
            return widened_linear(*args)
        return function(*args, **kwargs or {})


def widened_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` in float32, with a frozen weight that is widened a piece at a time."""
    product: Tensor = _WidenedProduct.apply(hidden, weight)
    return product if bias is None else product + bias


class _WidenedProduct(torch.autograd.Function):
    """Autograd alone would keep every widened piece, which is twice the weight."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        context.weight, (height, width) = weight, weight.shape
        rows = hidden.reshape(-1, width).float().contiguous()
        count = max(WIDENED_PIECE // width, FEWEST_WIDENED_ROWS)
        # One buffer serves all pieces: fresh memory costs more than the widening.
        wide = rows.new_empty(min(count, height), width)
        product = hidden.new_empty(len(rows), height)
        for piece, columns in zip(weight.split(count), product.split(count, dim=1), strict=True):
            columns.copy_(_linear(wide[: len(piece)].copy_(piece), rows).T)
        return product.view(*hidden.shape[:-1], height)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return widened_linear(gradient, context.weight.T), None


def _linear(left: Tensor, right: Tensor) -> Tensor:
    """On x86, oneDNN takes these products faster than MKL, to which `F.linear` gives them."""
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return F.linear(left, right)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return product
