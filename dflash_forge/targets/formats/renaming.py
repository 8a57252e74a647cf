"""From a checkpoint's names to a transformers model's, by that library's own rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from dflash_forge.targets.formats.weight import LayoutError, Reader, Shape, Weight


class Naming:
    def __init__(self, model: Any) -> None:
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._model, self._expected = model, model.state_dict()

    def renamed(self, stored: Mapping[str, Weight]) -> dict[str, Weight]:
        """Some rules depend on the order of the names, so it is transformers' order."""
        return {self.rename(key): stored[key] for key in sorted(stored, key=dot_natural_key)}

    def rename(self, key: str) -> str:
        name = self._apply(key, self._renamings, [])[0]
        return key if name not in self._expected and key in self._expected else name

    def converted(self, renamed: Mapping[str, Weight]) -> dict[str, Weight]:
        """Weights that the model has no place for stay as they are."""
        by_pattern = {each: rule for rule in self._converters for each in rule.source_patterns}
        weights: dict[str, Weight] = {}
        sources: dict[str, dict[str, list[Weight]]] = defaultdict(lambda: defaultdict(list))
        for key, weight in renamed.items():
            name, pattern = self._apply(key, [], self._converters)
            if pattern is None or name not in self._expected:
                weights[key] = weight
            else:
                sources[name][pattern].append(weight)
        for name, found in sources.items():
            rule = by_pattern[next(iter(found))]
            weights |= _Conversion(rule, name, found, self._model).weights()
        return weights

    def _apply(self, key: str, renamings: list[Any], converters: list[Any]) -> tuple[str, Any]:
        prefix = self._model.base_model_prefix
        name, pattern = rename_source_key(key, renamings, converters, prefix, self._expected)
        return name, pattern


@dataclass(frozen=True, eq=False)
class _Conversion:
    """Stored weights that transformers stacks, joins or splits while loading."""

    rule: Any
    first_name: str
    sources: dict[str, list[Weight]]  # by the rule's pattern
    model: Any

    @property
    def stacks_experts(self) -> bool:
        first = self.rule.operations[0]
        return isinstance(first, MergeModulelist) and first.dim == 0

    def run(self, tensors: dict[str, list[Tensor]]) -> dict[str, Tensor]:
        rule = copy(self.rule)
        rule.collected_tensors = tensors
        made = rule.convert(self.first_name, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}

    def weights(self) -> dict[str, Weight]:
        empty = {
            pattern: [torch.empty(weight.shape, device="meta") for weight in weights]
            for pattern, weights in self.sources.items()
        }
        try:
            made = self.run(empty)
        except (RuntimeError, ValueError, KeyError, IndexError):
            raise LayoutError(f"the parts of {self.first_name} do not fit together") from None
        return {name: _Converted(self, name, tuple(made[name].shape)) for name in made}


class _Converted(Weight):
    def __init__(self, conversion: _Conversion, name: str, shape: Shape) -> None:
        self.conversion, self.name, self.shape = conversion, name, shape
        sources = [weight for each in conversion.sources.values() for weight in each]
        self.parts = tuple(part for weight in sources for part in weight.parts)
        self.quantized = any(weight.quantized for weight in sources)

    def pieces(self, reader: Reader, rows: Tensor | None = None, fewest_rows: int = 1) -> Any:
        if self.conversion.stacks_experts:
            return super().pieces(reader, rows, fewest_rows)
        whole = self._convert(reader, self.conversion.sources)
        return [whole if rows is None else whole[rows]]

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        sources = self.conversion.sources
        if not self.conversion.stacks_experts:
            return self._convert(reader, sources)[rows]
        experts = rows.tolist()
        return self._convert(
            reader, {key: [each[i] for i in experts] for key, each in sources.items()}
        )

    def _convert(self, reader: Reader, sources: dict[str, list[Weight]]) -> Tensor:
        tensors = {
            pattern: [weight.read(reader, torch.float32) for weight in weights]
            for pattern, weights in sources.items()
        }
        return self.conversion.run(tensors)[self.name]
