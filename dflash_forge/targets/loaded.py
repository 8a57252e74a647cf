"""A target that the caller has loaded. It runs where it lies, and is left as it was."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.core.findings import ForgeError, info
from dflash_forge.core.progress import Progress, silent
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.in_memory import is_plain, offloader, values_of
from dflash_forge.targets.machine import Machine, PlacementOptions
from dflash_forge.targets.model import TargetModel
from dflash_forge.targets.placement import Placement, Planner
from dflash_forge.targets.size import Footprint, Part, TargetSize
from dflash_forge.targets.stored import StoredTarget
from dflash_forge.targets.target import Target
from dflash_forge.targets.weights import TargetWeights, overriding, quiet_transformers

_SETTINGS = {
    "training": False,  # not through `eval()`, in which some modules merge or swap weights
    "return_dict": True,
    # Trainers turn these on. The model would then keep its layers' outputs, through lasting hooks.
    **dict.fromkeys(("output_hidden_states", "_output_attentions", "output_router_logits"), False),
    "support_avx512bf16_for_cpu": False,  # or bitsandbytes repacks its weights for good
}


def open_target(facts: TargetFacts, progress: Progress = silent) -> Target:
    return (Target if facts.model is None else LoadedTarget)(facts, progress)


class LoadedTarget(Target):
    def planner(self, options: PlacementOptions) -> Planner:
        size = replace(TargetSize.of(self.weights), stored_bytes=0)
        return _InPlace(size, options, Machine.here(), self.weights)

    @contextmanager
    def load(self, placement: Placement) -> Iterator[TargetModel]:
        with quiet_transformers(), _borrowed(model := self.weights.skeleton):
            yield self._checked(TargetModel(model, self.weights.home))

    @cached_property
    def weights(self) -> _HeldWeights:
        return _HeldWeights(self.stored)

    def tables(self) -> tuple[Tensor, Tensor]:
        """The model's own tensors, not copies."""
        return self.weights.whole(self.weights.embedding), self.weights.whole(self.weights.head)


class _HeldWeights(TargetWeights):
    """Every module has its weights already."""

    def __init__(self, stored: StoredTarget) -> None:
        facts = stored.facts
        self.name, self.skeleton = facts.name, (model := facts.model)
        self._find_names()
        self.findings, self.nbytes = (), 0
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            if not is_plain(table._parameters.get("weight")):
                raise ForgeError(
                    "target-unsupported",
                    f"The drafter shares the embedding and the head of {facts.name}, and one is "
                    f"quantized or has an adapter ({type(table).__name__}).",
                    "Merge the adapter, or leave both unquantized, or pass the target's path.",
                )
        self.stored_dtype = model.get_input_embeddings().weight.dtype
        matrices = (each for each in self.for_text.values() if getattr(each, "ndim", 2) > 1)
        self.quantized = bool(facts.quantization) or not all(map(is_plain, matrices))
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
    """It runs as for inference, and then has its settings back."""
    with ExitStack() as undo, torch.compiler.set_stance("force_eager"):
        for module in model.modules():
            if module._non_persistent_buffers_set:  # dynamic RoPE follows the last text's length
                for held in (vars(module), module._buffers):
                    undo.callback(held.update, dict(held))
            for each in (module, vars(module).get("config")):
                if keys := _SETTINGS.keys() & getattr(each, "__dict__", ()):
                    undo.enter_context(overriding(each, **{key: _SETTINGS[key] for key in keys}))
        yield


@dataclass(frozen=True)
class _InPlace(Planner):
    """Only the drafter has to be placed."""

    weights: _HeldWeights

    @property
    def _gpus(self) -> list[int]:
        """Those that the model lies on, the head's first."""
        devices = [self.weights.home, *(each.device for each in self.weights.skeleton.parameters())]
        return list(dict.fromkeys(each.index for each in devices if each.type == "cuda"))

    def streamed(self, longest: int) -> Placement:
        gpus, dtype = self._gpus, self.size.dtype
        free = self.machine.gpus.free(gpus) if gpus else {}
        spare = min((free.get(at, 0) for at in gpus), default=self.machine.cpu_free) // 2
        if gpus:
            self.machine.gpus.open(gpus[0])
        return Placement(self.weights.home, dtype, dtype, {str(at): at for at in gpus}, spare)

    alone = streamed

    def live(self, drafters: Sequence[Checkpoint], longest: int = 0) -> Placement:
        return self.streamed(longest)

    def replay(self, drafters: Sequence[Checkpoint], *, target_runs: bool) -> Placement:
        """No further GPU is taken unasked, since it may be another rank's."""
        home, options = self.weights.home, self.options

        def planned(options: PlacementOptions, shared: torch.dtype | None = None) -> Placement:
            def head(dtype: torch.dtype, packed: bool) -> Footprint:
                return Footprint(Part((), (dtype != shared) * self.size.head * dtype.itemsize))

            planner = Planner(replace(self.size, footprint=head), options, self.machine)
            return planner.replay(drafters, target_runs=False)

        if options.device or options.gpus:
            return planned(options)
        with suppress(ForgeError):
            beside = replace(options, device=home.type, gpus=tuple(self._gpus[:1]) or None)
            return planned(beside, shared=self.size.dtype)
        message = f"The drafter does not fit beside the target's head on {home}, so it ran on the"
        note = info("gpus-full", f"{message} CPU.", "Name a GPU that has room, with --gpus.")
        return planned(replace(options, device="cpu")).noting(note)
