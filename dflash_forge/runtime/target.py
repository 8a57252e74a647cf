"""The target model, through transformers and accelerate."""

from __future__ import annotations

import gc
import inspect
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    DynamicCache,
)

from dflash_forge.findings import ForgeError
from dflash_forge.layers.cpu_products import lay_out_for_blocks
from dflash_forge.progress import Progress, silent
from dflash_forge.runtime.devices import Placement, out_of_memory_advice
from dflash_forge.runtime.quiet import quiet_transformers
from dflash_forge.runtime.target_files import TargetFiles

NORMED = -1  # as a layer: the last layer's output after the final norm
PREFILL_POSITIONS = 2048  # per pass, over the whole batch


def layers_for(taps: Iterable[int], depth: int, *, raw_last: bool = False) -> tuple[int, ...]:
    """What to read for a config's taps. transformers gives trainers the last layer normed."""
    return tuple(NORMED if tap == depth - 1 and not raw_last else tap for tap in taps)


class Target:
    def __init__(self, model: Any, device: torch.device | str = "cpu") -> None:
        self.model = model.eval().requires_grad_(False)
        self.device = torch.device(device)  # where tokens come from, and logits and taps go
        text = model.config.get_text_config(decoder=True)
        self.depth: int = text.num_hidden_layers
        self.hidden_size: int = text.hidden_size
        self.passes = 0
        self.decoder, self.layers = _decoder_of(model, self.depth)
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        embedding = model.get_input_embeddings().weight
        self._entry = self.device if embedding.is_meta else embedding.device

    def new_cache(self) -> DynamicCache:
        return DynamicCache(config=self.model.config)

    def forward(self, tokens: Tensor, cache: DynamicCache, start: int, keep: int = 1) -> Tensor:
        """Logits of the last `keep` of `tokens` [batch, count], which begin at `start`."""
        self.passes += 1
        positions = torch.arange(start, start + tokens.shape[1], device=self._entry)
        output = self.model(
            input_ids=tokens.to(self._entry),
            position_ids=positions.expand(len(tokens), -1),
            use_cache=True,
            logits_to_keep=keep,
            **{self._cache_name: cache},
        )
        logits: Tensor = output.logits[:, -keep:].to(self.device)
        return logits

    def prefill(self, tokens: Tensor, cache: DynamicCache, start: int = 0) -> Tensor:
        """Logits [batch, vocabulary] for what follows. In pieces, to bound the activations."""
        for piece in tokens.split(max(PREFILL_POSITIONS // len(tokens), 2), dim=1):
            logits = self.forward(piece, cache, start)
            start += piece.shape[1]
        if logits.amax().isnan():
            raise ForgeError(
                "target-not-finite",
                f"The target's logits are NaN in {str(self.model.dtype).removeprefix('torch.')}.",
                "Try --dtype bfloat16 or float32; if that does not help, its weights are damaged.",
            )
        return logits[:, 0]

    @contextmanager
    def capture(self, layers: Iterable[int], take: Callable[[int, Tensor], None]) -> Iterator[None]:
        """Pass these layers' outputs [batch, count, hidden] to `take`. No other one is kept."""

        def hook(layer: int) -> Callable[[Any, Any, Any], None]:
            return lambda _, __, out: take(layer, out if isinstance(out, Tensor) else out[0])

        with ExitStack() as hooks:
            for layer in set(layers):
                module = self.decoder if layer == NORMED else self.layers[layer]
                hooks.enter_context(module.register_forward_hook(hook(layer)))
            yield

    def vocabulary(self) -> tuple[Tensor, Tensor] | None:
        """The embedding and the output head, unless they are offloaded or quantized."""
        pair = self.model.get_input_embeddings().weight, self.model.get_output_embeddings().weight
        usable = all(not x.is_meta and x.is_floating_point() and x.itemsize > 1 for x in pair)
        return pair if usable else None


@contextmanager
def loaded_target(
    files: TargetFiles, placement: Placement, progress: Progress = silent
) -> Iterator[Target]:
    """The target, for the length of the block; then its memory and offload folder are freed."""
    with (
        tempfile.TemporaryDirectory(prefix="dflash-forge-") as folder,
        quiet_transformers(progress),
    ):
        target = Target(_load_model(files, placement, folder), placement.home)
        lay_out_for_blocks(target.model, target.model.get_output_embeddings())
        try:
            yield target
        finally:
            vars(target).clear()
            gc.collect()
            torch.cuda.empty_cache()


def _load_model(files: TargetFiles, placement: Placement, offload_folder: str) -> Any:
    name = files.facts.name
    shared = placement.offloads or len(placement.budgets) > 1
    try:
        with out_of_memory_advice():
            config = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
            is_text = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
            auto = AutoModelForCausalLM if is_text else AutoModelForImageTextToText
            model, loading = auto.from_pretrained(
                files.folder,
                dtype=placement.dtype,
                device_map="auto" if shared else {"": placement.home},
                max_memory=dict(placement.budgets) if shared else None,
                offload_folder=offload_folder,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
    except ForgeError:
        raise
    except Exception as failure:  # transformers has no one type for a model it cannot load
        cause = " ".join(str(failure).split())[:300].rstrip(".")
        raise ForgeError(
            "target-unsupported",
            f"transformers cannot load {name}: {cause}.",
            "Upgrade transformers, or install what it asks for. A repo's own code is never run.",
        ) from failure
    if missing := sorted(loading["missing_keys"]):
        raise ForgeError(
            "tensor-missing",
            f"{name} lacks {len(missing)} tensor(s), such as {missing[0]}, "
            "which transformers would fill with random values.",
            "Download the target again in full.",
        )
    return model


def _decoder_of(model: Any, depth: int) -> tuple[nn.Module, nn.ModuleList]:
    for module in model.get_decoder().modules():
        for child in module.children():
            if isinstance(child, nn.ModuleList) and len(child) == depth:
                return module, child
    raise ForgeError(
        "target-unsupported",
        f"The {depth} layers of {type(model).__name__} cannot be found, so none can be tapped.",
        "Measure this pair in its serving engine, with `dflash-forge probe`.",
    )
