"""A PEFT LoRA adapter, added to its base's weights as they are read."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from torch import Tensor

from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.core.findings import listed
from dflash_forge.targets.facts import Adapter
from dflash_forge.targets.formats.weight import LayoutError, Plain, Weight
from dflash_forge.targets.tensors import Reader

_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?A(\.weight)?")


class Adapted(Weight):
    """`base + scale * left @ right`. DoRA then gives each row the length in `magnitudes`."""

    def __init__(
        self,
        base: Weight,
        factors: tuple[Stored, Stored],
        scale: float,
        magnitudes: Stored | None,
        *,
        transposed: bool,
    ) -> None:
        self.factors, self.scale, self.magnitudes = factors, scale, magnitudes
        self.transposed = transposed
        a, b = factors
        shape = (a.shape[1], b.shape[0]) if transposed else (b.shape[0], a.shape[1])
        self.base = base.fitted(shape)
        super().__init__(shape, base, a, b, magnitudes)
        if self.base.shape != self.shape or a.shape[0] != b.shape[1]:
            raise LayoutError(
                f"the adapter's {a.stored_name} is for a weight of {list(self.shape)}, "
                f"and the base's is {list(base.shape)}"
            )

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        a, b = self.factors
        if self.transposed:
            left, right = reader.rows(a, rows, dim=1).T, reader.whole(b).T
        else:
            left, right = reader.rows(b, rows), reader.whole(a)
        values = self.base.decode(reader, rows).float()
        values.addmm_(left.float(), right.float(), alpha=self.scale)
        if self.magnitudes:
            values *= (reader.rows(self.magnitudes, rows) / values.norm(dim=1))[:, None]
        return values


def apply_adapter(
    base: dict[str, Weight],
    adapter: Adapter,
    tensors: Iterable[Stored],
    rename: Callable[[str], str],
) -> dict[str, Weight]:
    """`rename` turns the names that the adapter was trained under into those of `base`."""
    stored = {
        tensor.stored_name.removeprefix("base_model.model.").replace(".base_layer.", "."): tensor
        for tensor in tensors
    }
    weights = dict(base)
    for name in [name for name in stored if rename(name) in base]:  # modules saved whole
        weights[rename(name)] = Plain(stored.pop(name))
    for found in filter(None, [_FACTOR.fullmatch(name) for name in stored]):
        module, name = found[1], rename(f"{found[1]}.weight")
        second = f"{module}.lora_{found[2] or ''}B{found[3] or ''}"
        shapes = [stored[factor].shape for factor in (found[0], second) if factor in stored]
        if name not in weights or [len(shape) for shape in shapes if all(shape)] != [2, 2]:
            continue
        a, b = stored.pop(found[0]), stored.pop(second)
        transposed = bool(found[2]) or adapter.transposed
        lengths = None if transposed else stored.pop(f"{module}.lora_magnitude_vector", None)
        scale = adapter.scale(module, rank=a.shape[0])
        weights[name] = Adapted(weights[name], (a, b), scale, lengths, transposed=transposed)
    if stored:
        names = listed(sorted(stored), 2)
        raise LayoutError(f"the adapter's {names} cannot be added to any weight of its base")
    return weights
