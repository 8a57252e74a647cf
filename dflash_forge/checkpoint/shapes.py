"""Asking a tensor table for shapes, with one clear error when it lacks or contradicts one."""

from __future__ import annotations

from dflash_forge.checkpoint.linears import PARTS, Linear, find_linear
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.core.findings import ForgeError


class Shapes:
    """Remembers what was asked for, so that the rest can be reported as unexplained."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tensors = checkpoint.tensors
        self.source = checkpoint.source
        self.explained: set[str] = set()
        self.linears: dict[str, Linear] = {}
        self.absent: str | None = None  # the tensor whose absence ended the reading

    def has_linear(self, name: str) -> bool:
        return any(f"{name}.{part}" in self.tensors for part in PARTS)

    def shape(self, name: str, rank: int) -> tuple[int, ...]:
        if name not in self.tensors:
            raise self.missing(name)
        shape = self.tensors[name].shape
        if len(shape) != rank or 0 in shape:
            raise self.contradiction(
                f"{name} has shape {list(shape)}, not {rank} dimension(s) of positive length"
            )
        self.explained.add(name)
        return shape

    def expect(self, name: str, *expected: int) -> None:
        if (shape := self.shape(name, len(expected))) != expected:
            raise self._mismatch(name, shape, expected)

    def linear(self, name: str) -> Linear:
        linear = find_linear(self.tensors, name)
        if linear is None and not self.has_linear(name):
            raise self.missing(f"{name}.weight")
        if linear is None or not linear.rows or not linear.columns:
            raise self.contradiction(f"{name} has no weight matrix of a known layout")
        self.explained.update(f"{name}.{part}" for part in PARTS)
        self.linears[name] = linear
        return linear

    def expect_linear(self, name: str, rows: int, inputs: int) -> None:
        linear = self.linear(name)
        if linear.rows != rows or not linear.takes(inputs):
            raise self._mismatch(f"{name}.weight", linear.tensor.shape, (rows, inputs))

    def divide(self, total: int, unit: int, what: str, unit_name: str) -> int:
        if total % unit:
            raise self.contradiction(f"{what} ({total}) is not a multiple of {unit_name} ({unit})")
        return total // unit

    def missing(self, name: str) -> ForgeError:
        self.absent = name
        return ForgeError(
            "tensor-missing",
            f"{self.source} looks like a DFlash drafter but lacks {name}.",
            "Use the whole checkpoint: fetch every shard, or save it again in full.",
        )

    def contradiction(self, cause: str) -> ForgeError:
        return ForgeError(
            "tensor-contradiction",
            f"The tensors of {self.source} contradict each other: {cause}.",
            "Save it again from one model, with any tensor-parallel or FSDP pieces merged. "
            "If an engine loads it as it is, it has a layout that dflash-forge does not know.",
        )

    def _mismatch(self, name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> ForgeError:
        return self.contradiction(
            f"{name} has shape {list(shape)} where the others imply {list(expected)}"
        )
