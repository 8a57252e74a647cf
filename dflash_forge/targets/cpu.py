"""What makes a CPU quick at the small products of decoding."""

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

INTERVAL = 0.25  # seconds between looks at the load; the kernel counts CPU time in hundredths
FEW_ROWS = 32
WIDENED_PIECE = 1 << 21  # values, few enough to stay in the processor's cache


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
        return F.linear(hidden, head)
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
            return _widened_linear(*args)
        return function(*args, **kwargs or {})


def _widened_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    wide, rows = hidden.float(), max(WIDENED_PIECE // weight.shape[1], 1)
    pieces = [F.linear(wide, piece.float()).to(hidden.dtype) for piece in weight.split(rows)]
    product = torch.cat(pieces, dim=-1)
    return product if bias is None else product + bias
