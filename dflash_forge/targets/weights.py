"""A target's weights under transformers' own names, decoded from any format as they are needed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.targets import skeleton
from dflash_forge.targets.base_model import cannot_run
from dflash_forge.targets.formats.accounting import account_for, refuse_bare_codes
from dflash_forge.targets.formats.lazy import LazyWeight
from dflash_forge.targets.formats.lora import apply_adapter
from dflash_forge.targets.formats.renaming import Naming
from dflash_forge.targets.formats.safetensors import gather_weights
from dflash_forge.targets.formats.weight import LayoutError, Reader, Weight
from dflash_forge.targets.stored import StoredTarget
from dflash_forge.targets.tensors import FLOATS

Device = torch.device | str


class TargetWeights:
    """Built from headers alone, so a target that cannot be run is refused before its download."""

    def __init__(self, stored: StoredTarget) -> None:
        self.name = stored.facts.name
        self.config = skeleton.model_config(stored.config, self.name)
        self.skeleton = model = self.empty_model(torch.float32)
        paths = {module: path for path, module in model.named_modules()}
        if model.get_output_embeddings() is None:
            raise cannot_run(stored.facts, f"{type(model).__name__} names no output head")
        self.embedding = f"{paths[model.get_input_embeddings()]}.weight"
        self.head = f"{paths[model.get_output_embeddings()]}.weight"
        needed = _for_text(model, paths[model.get_decoder()], self.head)
        try:
            self.by_name = _named_weights(stored, model)
            self.findings = tuple(account_for(self.by_name, needed, model, self.name))
        except LayoutError as cause:
            raise cannot_run(stored.facts, str(cause)) from None
        self.text_names = frozenset(needed)
        used = {self.by_name[name] for name in needed}
        self.quantized = any(weight.quantized for weight in used)
        self.nbytes = sum(part.nbytes for part in {part for each in used for part in each.parts})
        self.stored_dtype = FLOATS.get(self.by_name[self.embedding].parts[0].dtype, torch.bfloat16)
        if self.by_name[self.head] is self.by_name[self.embedding]:
            self.head = self.embedding

    def empty_model(self, dtype: torch.dtype, *, lazy_experts: bool = True) -> Any:
        return skeleton.empty_model(self.config, self.name, dtype, lazy_experts=lazy_experts)

    def sized_model(self, dtype: torch.dtype, *, packed: bool) -> Any:
        """An empty model for planning, whose every parameter has the bytes that it will hold."""
        model = self.empty_model(dtype)
        counted: set[Stored] = set()
        for name, owner, leaf in list(skeleton.slots(model)):
            weight = self.by_name.get(name)
            if name not in self.text_names and getattr(owner, leaf).is_meta:
                size = 0
            elif weight and packed and weight.quantized:
                size = sum(part.nbytes for part in set(weight.parts) - counted)
                counted |= set(weight.parts)
            else:
                continue
            sized = torch.empty(size, dtype=torch.uint8, device="meta")
            setattr(owner, leaf, nn.Parameter(sized, requires_grad=False))
        if self.head == self.embedding:
            model.get_output_embeddings().weight = model.get_input_embeddings().weight
        return model

    def read(
        self,
        name: str,
        dtype: torch.dtype,
        device: Device = "cpu",
        rows: slice | Tensor | None = None,
    ) -> Tensor:
        weight = self.by_name[name]
        if isinstance(rows, slice):
            rows = torch.arange(*rows.indices(weight.shape[0]))
        return weight.read(Reader(device), dtype, None if rows is None else rows.to(device))

    @contextmanager
    def loaded(
        self, model: Any, module: nn.Module, device: Device, *, lazy: bool = False
    ) -> Iterator[None]:
        """Gives one module of an `empty_model` its weights, for the length of the block.

        With `lazy`, its matrices stay in their files. Stacked experts always do.
        """
        device = torch.device(device)
        prefix = next(path for path, each in model.named_modules() if each is module)
        places = list(skeleton.slots(module, prefix))
        before = {owner: dict(vars(owner)) for _, owner, _ in places}
        try:
            for name, owner, leaf in places:
                empty, weight = getattr(owner, leaf), self.by_name.get(name)
                # An instance attribute hides the parameter, and needs to be no tensor.
                if weight is None:
                    vars(owner)[leaf] = empty if empty.is_meta else empty.to(device)
                elif self.stays_lazy(name, lazy_matrices=lazy):
                    vars(owner)[leaf] = LazyWeight(weight, empty.dtype, device)
                else:
                    vars(owner)[leaf] = weight.read_or_map(Reader(device), empty.dtype)
            yield
        finally:
            for _, owner, leaf in places:
                vars(owner).pop(leaf, None)
                if leaf in before[owner]:
                    vars(owner)[leaf] = before[owner][leaf]

    def stays_lazy(self, name: str, *, lazy_matrices: bool) -> bool:
        dimensions = len(self.by_name[name].shape)
        is_matrix = dimensions == 2 and name.endswith(".weight")
        is_experts = dimensions == 3 and "experts" in name
        is_other_tower = name not in self.text_names and dimensions > 1
        return is_experts or is_other_tower or (is_matrix and lazy_matrices)


def _for_text(model: Any, decoder: str, head: str) -> dict[str, Tensor]:
    """The weights that text passes through: all of them, but for a wrapper's other towers."""
    weights: dict[str, Tensor] = model.state_dict()
    if model.config.get_text_config(decoder=True) is model.config:
        return weights
    inside = (decoder, head.removesuffix("weight"))
    return {name: weight for name, weight in weights.items() if name.startswith(inside)}


def _named_weights(stored: StoredTarget, model: Any) -> dict[str, Weight]:
    naming, tensors = Naming(model), stored.checkpoint.tensors.values()
    if stored.checkpoint.format == "gguf":
        from dflash_forge.targets.formats.gguf import gguf_weights

        weights = gguf_weights(tensors, model.config)
    else:
        weights = naming.renamed(gather_weights(tensors, stored.quantization))
        refuse_bare_codes(weights, model)
    for pair in model.all_tied_weights_keys.items():
        for copy, original in (pair, pair[::-1]):
            if original in weights:
                weights.setdefault(copy, weights[original])
    if stored.facts.adapter and stored.adapter:
        changes = stored.adapter.tensors.values()
        weights = apply_adapter(weights, stored.facts.adapter, changes, naming.rename)
    weights = naming.converted(weights)
    for name, expected in model.state_dict().items():
        if name in weights:
            weights[name] = weights[name].fitted(tuple(expected.shape))
    return weights
