"""Where the user asked for the models to run."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dflash_forge.core.findings import ForgeError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class PlacementOptions:
    """`None` leaves the choice to the planner."""

    gpus: tuple[int, ...] | None = None
    device: str | None = None  # "cpu", "cuda" or "mps"
    dtype: str | None = None
    max_memory: int | None = None  # bytes of weights per device; the rest is offloaded

    @classmethod
    def parse(
        cls,
        *,
        gpus: str | Sequence[int] | None = None,
        device: str | None = None,
        dtype: str | None = None,
        max_memory: str | None = None,
    ) -> PlacementOptions:
        """From the options as typed. GPUs that do not exist are refused at once."""
        device = device and device.strip().lower()
        if device and device.startswith("cuda:") and gpus is None:
            device, gpus = "cuda", device.removeprefix("cuda:")
        if device not in (None, "cpu", "cuda", "mps"):
            raise _invalid(f"--device {device}", "Use cpu, cuda, cuda:N or mps.")
        if gpus is not None and device not in (None, "cuda"):
            raise _invalid(f"--gpus together with --device {device}", "Give one of them.")
        if dtype is not None and dtype not in DTYPES:
            raise _invalid(f"--dtype {dtype}", f"Use one of {', '.join(DTYPES)}.")
        indices = None if gpus is None else parse_gpus(gpus)
        size = None if max_memory is None else _parse_size(max_memory)
        if indices or device == "cuda":
            _check_present(indices or (0,), torch.cuda.device_count())
        return cls(indices, device, dtype, size)


def parse_gpus(gpus: str | Sequence[int]) -> tuple[int, ...]:
    words = gpus.replace(",", " ").split() if isinstance(gpus, str) else list(map(str, gpus))
    if not words or not all(re.fullmatch("[0-9]{1,4}", word) for word in words):
        raise _invalid(f"--gpus {gpus!r}", "Give GPU numbers, such as --gpus 0,1.")
    return tuple(sorted(set(map(int, words))))


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]+)?)\s*([KMGT])(i?)B?\s*", text, re.IGNORECASE)
    if not match or not float(match[1]):
        raise _invalid(f"--max-memory {text!r}", "Give a size with its unit, such as 20GiB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2].upper()))


def _check_present(gpus: Sequence[int], count: int) -> None:
    if missing := [index for index in gpus if index >= count]:
        build = "" if torch.backends.cuda.is_built() else " (this torch was built without CUDA)"
        choice = f"Choose from 0 to {count - 1}, as CUDA_VISIBLE_DEVICES numbers them, or use"
        raise ForgeError(
            "gpu-not-found",
            f"There is no GPU {', '.join(map(str, missing))}: torch sees {count or 'none'}{build}.",
            f"{choice if count else 'Check the driver and CUDA_VISIBLE_DEVICES, or use'} "
            "--device cpu.",
        )


def _invalid(what: str, fix: str) -> ForgeError:
    return ForgeError("option-invalid", f"Cannot use {what}.", fix)
