"""The GPUs: what is free on each, and why one cannot be used.

A CUDA context takes hundreds of megabytes until the process ends, which a server may not have to
spare. So nvidia-smi is asked where it can tell, and a GPU is opened only once it is chosen.
"""

from __future__ import annotations

import os
import platform
import re
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from dflash_forge.core.findings import Finding, warning

CONTEXT_BYTES = 600 << 20  # assumed, for a GPU that is yet to be opened
_BUILDS = "https://pytorch.org/get-started/locally"
_NO_GPU = "Found no NVIDIA driver|No (CUDA|HIP) GPUs are available"
# By the words of torch or of CUDA.
_FIXES = {
    "not compiled with CUDA enabled": f"Install a CUDA build of torch ({_BUILDS})",
    r"driver on your system is too old \(found version \d+\)|driver version is insufficient": (
        f"This torch needs a driver for CUDA {torch.version.cuda}. Update the driver, or install "
        f"a torch for the CUDA version that nvidia-smi shows ({_BUILDS})"
    ),
    "forward compatibility was attempted|unsupported display driver": (
        "The driver's library does not match its kernel module. Reboot if the driver was updated, "
        "or take CUDA's compat folder out of LD_LIBRARY_PATH"
    ),
    "no kernel image is available|invalid device function": (
        f"Install a torch that was built for this GPU's architecture ({_BUILDS})"
    ),
    "busy or unavailable": (
        "If nvidia-smi shows an exclusive compute mode, only one process can use it at a time. "
        "Stop that one, or choose another GPU"
    ),
}


class Gpus(ExitStack):
    """Closing it makes current again the device that was so before."""

    def __init__(self, host_free: Callable[[], int]) -> None:
        super().__init__()
        self.host_free = host_free  # for a GPU that has no memory of its own
        self.faults: dict[int, str] = {}  # in torch's words
        self.full: set[int] = set()  # without room even for a context
        self.shared: set[int] = set()  # their memory is the host's
        self.opened: set[int] = set()

    def free(self, named: Sequence[int] | None) -> dict[int, int]:
        """Bytes on each usable GPU. With `named`, on any other only if that takes no context."""
        listed, free = {} if named and all(map(_is_in_use, named)) else _listed_free(), {}
        # Where torch counts none, asking for the first makes it say why.
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        may_exist = not is_hidden and (listed or torch.backends.cuda.is_built())
        for index in range(torch.cuda.device_count() or bool(may_exist)):
            if index not in self.faults and index not in self.full:
                with self._noting_faults(index):
                    if (size := self._free(index, listed, not named or index in named)) is not None:
                        free[index] = size
        return dict(sorted((free | dict.fromkeys(self.full, 0)).items()))

    def open(self, index: int) -> bool:
        """Whether a kernel runs there. It becomes current, since libraries launch on that one."""
        with self._noting_faults(index):
            torch.ones(1, device=f"cuda:{index}").item()
            self.enter_context(torch.cuda.device(index))
            self.opened.add(index)
            return True
        return False

    def findings(self, named: Sequence[int] | None) -> Iterator[Finding]:
        """One for each reason that some of these GPUs cannot be used."""
        faults = {at: said for at, said in self.faults.items() if not named or at in named}
        for said in dict.fromkeys(faults.values()):
            known = (fix for words, fix in _FIXES.items() if re.search(words, said))
            fix = next(known, "Check the driver with nvidia-smi")
            which = ", ".join(str(at) for at in sorted(faults) if faults[at] == said)
            message = f"GPU {which} cannot be used: {said.rstrip('.')}."
            yield warning("gpu-unusable", message, f"{fix}; or use --device cpu.")

    def _free(self, index: int, listed: dict[str, int | None], may_open: bool) -> int | None:
        properties = torch.cuda.get_device_properties  # this takes no context
        # By UUID, since nvidia-smi ignores CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER.
        free: int | None
        if _is_in_use(index):  # what this process has cached is free to it
            cached = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
            free = torch.cuda.mem_get_info(index)[0] + cached
        elif listed and (free := listed.get(f"GPU-{properties(index).uuid}")) is not None:
            free = max(free - CONTEXT_BYTES * (index not in self.opened), 0)
        elif may_open:
            free = torch.cuda.mem_get_info(index)[0]
        else:
            return None
        # An AMD APU has a part set aside for it, and WSL's memory is only a part of the host's.
        is_own = torch.version.hip or "microsoft" in platform.release()
        if is_own or not properties(index).is_integrated:
            return free
        self.shared.add(index)
        return self.host_free()  # CUDA would count the page cache as taken

    @contextmanager
    def _noting_faults(self, index: int) -> Iterator[None]:
        try:
            yield
        except (AssertionError, RuntimeError, torch.cuda.DeferredCudaCallError) as failure:
            said = str(failure).partition("\n")[0].partition(". Please")[0]
            if "out of memory" in said:
                self.full.add(index)
            elif torch.cuda.device_count() or not re.search(_NO_GPU, said):
                self.faults[index] = said


def _is_in_use(index: int) -> bool:
    return torch.cuda.is_initialized() and torch.cuda.memory_reserved(index) > 0


def _listed_free() -> dict[str, int | None]:
    """Bytes by UUID. None for a GPU that gives no figure, or one for all its MIG instances."""
    query = "--query-gpu=uuid,memory.free,mig.mode.current"
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    try:
        table = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    return {
        uuid: int(free) << 20 if free.isdecimal() and mig != "Enabled" else None
        for uuid, free, mig in re.findall(r"(?m)^(GPU-\S+), (.*), (.*)$", table)
    }
