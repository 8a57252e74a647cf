"""A target that the caller has loaded. It runs where it lies, and is left as it was."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.core.findings import ForgeError, info
from dflash_forge.core.progress import Progress, silent
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.in_memory import is_plain, offloader, values_of
from dflash_forge.targets.machine import Machine, PlacementOptions
from dflash_forge.targets.model import TargetModel
from dflash_forge.targets.placement import Placement, Planner, Where
from dflash_forge.targets.size import Footprint, Part, TargetSize
from dflash_forge.targets.target import Target
from dflash_forge.targets.weights import TargetWeights, quiet_transformers

# Trainers turn these on. The model would then keep every layer's output, through lasting hooks.
_OUTPUTS = ("output_hidden_states", "_output_attentions", "output_router_logits")


def open_target(facts: TargetFacts, progress: Progress = silent) -> Target:
    return (Target if facts.model is None else LoadedTarget)(facts, progress)


class LoadedTarget(Target):
    def planner(self, options: PlacementOptions) -> Planner:
        size = replace(TargetSize.of(self.weights), stored_bytes=0)
        return _InPlace(size, options, Machine.here(), self.weights)

    @contextmanager
    def load(self, placement: Placement) -> Iterator[TargetModel]:
        with quiet_transformers(), _borrowed(self.facts.model):
            yield self._checked(TargetModel(self.facts.model, self.weights.home))

    @cached_property
    def weights(self) -> _HeldWeights:
        return _HeldWeights(self.facts)

    def tables(self) -> tuple[Tensor, Tensor]:
        """The model's own tensors, not copies."""
        return self.weights.whole(self.weights.embedding), self.weights.whole(self.weights.head)


class _HeldWeights(TargetWeights):
    """Every module has its weights already."""

    def __init__(self, facts: TargetFacts) -> None:
        self.name, self.skeleton = facts.name, (model := facts.model)
        self._find_names()
        self.findings, self.nbytes = (), 0
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            if any(table.children()) or not is_plain(getattr(table, "weight", None)):
                raise ForgeError(
                    "target-unsupported",
                    f"The drafter shares the embedding and the head of {facts.name}, and one is "
                    f"quantized or has an adapter ({type(table).__name__}).",
                    "Merge the adapter, or leave both unquantized, or pass the target's path.",
                )
        self.stored_dtype = model.get_input_embeddings().weight.dtype
        has_codes = not all(map(is_plain, model.parameters()))
        self.quantized = has_codes or bool(facts.quantization)
        self.adapted = any(hasattr(each, "base_layer") for each in model.modules())  # PEFT's

    @property
    def home(self) -> torch.device:
        """Where the head computes now."""
        head = self.skeleton.get_output_embeddings()
        hook = offloader(head)
        return torch.device(hook.execution_device if hook else head.weight.device)

    def whole(self, name: str) -> Tensor:
        values: Tensor = values_of(self.skeleton, name, self.for_text[name])
        return values

    def read(self, name: str, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
        values = self.whole(name)
        return (values if rows is None else values[rows.cpu()]).to("cpu", dtype)

    def empty_model(self, dtype: torch.dtype, *, lazy_experts: bool = True) -> Any:
        return self.skeleton

    def loaded(self, model: Any, module: nn.Module, *_: Any, **__: Any) -> Any:
        return _borrowed(module)


@contextmanager
def _borrowed(model: nn.Module) -> Iterator[None]:
    """It runs as for inference. Afterwards, every attribute and buffer is the one that it was.

    `eval()` is not called, since some modules then merge or swap weights.
    """
    modules = list(model.modules())
    found = (vars(module).get("config") for module in modules)
    configs = {id(each): vars(each) for each in found if isinstance(each, PreTrainedConfig)}
    held = [*configs.values(), *map(vars, modules), *(module._buffers for module in modules)]
    before = [dict(each) for each in held]
    try:
        for module in modules:
            module.training = False
        for config in configs.values():
            config.update(dict.fromkeys(config.keys() & _OUTPUTS, False), return_dict=True)
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for now, then in zip(held, before, strict=True):
            now.clear()
            now.update(then)


@dataclass(frozen=True)
class _InPlace(Planner):
    """Only the drafter has to be placed."""

    weights: _HeldWeights

    def streamed(self, longest: int) -> Placement:
        home, dtype = self.weights.home, self.size.dtype
        devices = {each.device for each in self.weights.skeleton.parameters()} | {home}
        gpus = sorted(each.index for each in devices if each.type == "cuda")
        free = self.machine.gpus.free(gpus) if gpus else {}
        spare = min((free.get(at, 0) for at in gpus), default=self.machine.cpu_free) // 2
        if home.type == "cuda":
            self.machine.gpus.open(home.index)
        places: dict[str, Where] = {str(at): at for at in gpus}
        return Placement(home, dtype, dtype, places, spare)

    alone = streamed

    def live(self, drafters: Sequence[Checkpoint], longest: int = 0) -> Placement:
        return self.streamed(longest)

    def replay(self, drafters: Sequence[Checkpoint], *, target_runs: bool) -> Placement:
        home, options = self.weights.home, self.options

        def beside(options: PlacementOptions, shared: torch.dtype | None = None) -> Placement:
            def head(dtype: torch.dtype, packed: bool) -> Footprint:
                return Footprint(Part((), (dtype != shared) * self.size.head * dtype.itemsize))

            planner = Planner(replace(self.size, footprint=head), options, self.machine)
            return planner.replay(drafters, target_runs=False)

        if options.device or options.gpus:
            return beside(options)
        gpus = (home.index,) if home.type == "cuda" else None
        with suppress(ForgeError):
            return beside(replace(options, device=home.type, gpus=gpus), self.size.dtype)
        note = info("gpus-full", f"The drafter does not fit beside the target's head, on {home}.")
        return beside(options).noting(note)
