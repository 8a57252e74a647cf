"""The target model, run through transformers."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from dflash_forge.core.findings import Finding, ForgeError
from dflash_forge.core.progress import Progress, silent
from dflash_forge.drafters.layers.attention import without_cudnn_attention
from dflash_forge.drafters.layers.cpu_products import lay_out_for_blocks
from dflash_forge.targets.devices import Placement, out_of_memory_advice
from dflash_forge.targets.quiet import quiet_transformers
from dflash_forge.targets.resident import load_model
from dflash_forge.targets.sanity import SCORED_TOKENS, check_loss, sample_tokens
from dflash_forge.targets.skeleton import decoder_of
from dflash_forge.targets.target_files import TargetFiles

NORMED = -1  # as a layer: the last layer's output after the final norm
PREFILL_POSITIONS = 2048  # per pass, over the whole batch


def layers_for(taps: Iterable[int], depth: int, *, raw_last: bool = False) -> tuple[int, ...]:
    """What to read for a config's taps. transformers gives trainers the last layer normed."""
    return tuple(NORMED if tap == depth - 1 and not raw_last else tap for tap in taps)


def states_of(output: Any, hidden_size: int) -> Tensor:
    """[batch, count, hidden], from what a layer or the decoder returns."""
    states: Tensor = output if isinstance(output, Tensor) else output[0]
    if states.shape[2:] != (hidden_size,):
        raise ForgeError(
            "target-unsupported",
            "The target's layers pass on several states for each token, "
            "and its engine decides how a drafter sees them.",
            "Let vLLM compute the states, with `dflash-forge trace --states`, "
            "or measure the running pair with `dflash-forge probe`.",
        )
    return states


class Target:
    def __init__(self, model: Any, device: torch.device | str = "cpu") -> None:
        self.model = model.eval().requires_grad_(False)
        self.device = torch.device(device)  # where tokens come from, and logits and taps go
        text = model.config.get_text_config(decoder=True)
        self.hidden_size: int = text.hidden_size
        self.decoder, self.layers = decoder_of(model)
        self.depth = len(self.layers)
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        embedding = model.get_input_embeddings().weight
        self._entry = self.device if embedding.is_meta else embedding.device
        self.passes = 0
        self.findings: list[Finding] = []  # from the check after loading

    def new_cache(self) -> DynamicCache:
        return DynamicCache(config=self.model.config)

    def forward(
        self,
        tokens: Tensor,
        cache: DynamicCache,
        start: int,
        keep: int = 1,
        padding: Tensor | None = None,
    ) -> Tensor:
        """Logits of the last `keep` of `tokens` [batch, count], which begin at `start`.

        `padding` [batch] counts the places on the left of each row that hold no token.
        """
        self.passes += 1
        places = torch.arange(start + tokens.shape[1], device=self._entry).expand(len(tokens), -1)
        inputs: dict[str, Any] = {self._cache_name: cache}
        if padding is not None:
            places = places - padding.to(self._entry)[:, None]
            inputs["attention_mask"], places = places >= 0, places.clamp(min=0)
        with without_cudnn_attention():
            output = self.model(
                input_ids=tokens.to(self._entry),
                position_ids=places[:, start:],
                use_cache=True,
                logits_to_keep=keep,
                **inputs,
            )
        logits: Tensor = output.logits[:, -keep:].to(self.device)
        return logits

    def prefill(
        self, tokens: Tensor, cache: DynamicCache, start: int = 0, padding: Tensor | None = None
    ) -> Tensor:
        """Logits [batch, vocabulary] for what follows. In pieces, to bound the activations."""
        for piece in tokens.split(max(PREFILL_POSITIONS // len(tokens), 2), dim=1):
            logits = self.forward(piece, cache, start, padding=padding)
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
            return lambda _, __, out: take(layer, states_of(out, self.hidden_size))

        def every_position(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            """Gemma 4 E2B would run its last layers only where logits are wanted."""
            return args, {name: value for name, value in kwargs.items() if name != "logits_to_keep"}

        with ExitStack() as hooks:
            hooks.enter_context(
                self.decoder.register_forward_pre_hook(every_position, with_kwargs=True)
            )
            for layer in set(layers):
                module = self.decoder if layer == NORMED else self.layers[layer]
                hooks.enter_context(module.register_forward_hook(hook(layer)))
            yield

    def vocabulary(self) -> tuple[Tensor, Tensor] | None:
        """The embedding and the output head, unless they are offloaded or quantized."""
        pair = self.model.get_input_embeddings().weight, self.model.get_output_embeddings().weight
        usable = all(isinstance(weight, Tensor) and not weight.is_meta for weight in pair)
        return pair if usable else None


@contextmanager
def loaded_target(
    files: TargetFiles, placement: Placement, progress: Progress = silent
) -> Iterator[Target]:
    """The target, checked, for the length of the block; then its memory is freed."""
    with quiet_transformers():
        target = _checked_target(files, placement, progress)
        try:
            yield target
        finally:
            vars(target).clear()
            gc.collect()
            torch.cuda.empty_cache()


def _checked_target(files: TargetFiles, placement: Placement, progress: Progress) -> Target:
    with out_of_memory_advice():
        model = load_model(
            files.weights,
            placement.dtype,
            placement.home,
            placement.device_map,
            packed=placement.packed,
            progress=progress,
        )
        lay_out_for_blocks(model, model.get_output_embeddings())
        target = Target(model, placement.home)
        target.findings += files.weights.findings
        if tokens := sample_tokens(files):
            with torch.inference_mode():
                cache, keep = target.new_cache(), SCORED_TOKENS + 1
                logits = target.forward(torch.tensor([tokens]), cache, 0, keep)[0]
            target.findings += check_loss(files, tokens, logits)
    return target
