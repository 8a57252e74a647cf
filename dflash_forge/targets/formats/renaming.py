"""From a checkpoint's names to a transformers model's, by that library's own rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from itertools import chain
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

from dflash_forge.targets.formats.weight import LayoutError, Shape, Weight
from dflash_forge.targets.tensors import Reader


class Naming:
    def __init__(self, model: Any) -> None:
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._model, self._expected = model, model.state_dict()
        self._prefix = model.base_model_prefix

    def renamed(self, stored: Mapping[str, Weight]) -> dict[str, Weight]:
        """Some rules depend on the order of the names, so it is transformers' order."""
        return {self.rename(key): stored[key] for key in sorted(stored, key=dot_natural_key)}

    def rename(self, key: str) -> str:
        name = rename_source_key(key, self._renamings, [], self._prefix, self._expected)[0]
        return key if name not in self._expected and key in self._expected else name

    def converted(self, renamed: Mapping[str, Weight]) -> dict[str, Weight]:
        """Weights that the model has no place for stay as they are."""
        by_pattern = {each: rule for rule in self._converters for each in rule.source_patterns}
        weights: dict[str, Weight] = {}
        sources: dict[str, dict[str, list[Weight]]] = defaultdict(lambda: defaultdict(list))
        for key, weight in renamed.items():
            name, pattern = rename_source_key(
                key, [], self._converters, self._prefix, self._expected
            )
            if pattern is None or name not in self._expected:
                weights[key] = weight
            else:
                sources[name][pattern].append(weight)
        for name, found in sources.items():
            rule = by_pattern[next(iter(found))]
            weights |= _Conversion(rule, name, found, self._model).weights()
        return weights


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
        super().__init__(shape, *chain(*conversion.sources.values()))
        self.conversion, self.name = conversion, name

    def pieces(self, reader: Reader, rows: Tensor | None = None, fewest_rows: int = 1) -> Any:
        if self.conversion.stacks_experts:
            return super().pieces(reader, rows, fewest_rows)
        whole = self._convert(reader, self.conversion.sources)
        return [whole if rows is None else whole[rows]]

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        sources = self.conversion.sources
        if not self.conversion.stacks_experts:
            return self._convert(reader, sources)[rows]
        picked = {key: [experts[i] for i in rows.tolist()] for key, experts in sources.items()}
        return self._convert(reader, picked)

    def _convert(self, reader: Reader, sources: dict[str, list[Weight]]) -> Tensor:
        tensors = {
            pattern: [weight.read(reader, torch.float32) for weight in weights]
            for pattern, weights in sources.items()
        }
        return self.conversion.run(tensors)[self.name]
