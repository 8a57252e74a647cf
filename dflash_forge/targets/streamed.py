"""One pass over a target of any size: all the text meets one layer, and then the next.

A family's own forward code does more than call its layers. It scales embeddings, builds masks and
rotations, and hands values from layer to layer. So that code is what runs here, once for each layer
and batch: the layers that are done return what was kept of the last one, and the call is left as
soon as the current layer has answered.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import psutil
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutputWithPast

from dflash_forge.core.progress import Progress, silent
from dflash_forge.targets.cpu import spare_threads
from dflash_forge.targets.facts import NORMED
from dflash_forge.targets.model import TargetModel, is_finite, not_finite, states_of
from dflash_forge.targets.tensors import uncache
from dflash_forge.targets.weights import TargetWeights, quiet_transformers, slots

BATCH_POSITIONS = 2048
MOST_PADDING = 48  # positions of one text; beyond that, another batch costs less
LOGIT_VALUES = 1 << 26  # computed at once

Take = Callable[[int, list[Tensor]], None]  # a layer, and its states [tokens, hidden] of each text


@dataclass
class Carry:
    """All that the next layer needs. It is kept on the CPU, by batch number."""

    done: int = 0  # layers
    outputs: dict[int, Any] = field(default_factory=dict)
    shared: dict[int, dict[str, Any]] = field(default_factory=dict)  # keys that later layers reuse
    after_layer: Callable[[Carry], None] = lambda carry: None


class _Answered(Exception):
    """Leaves the model's forward code."""


class _Decoded(BaseModelOutputWithPast):  # type: ignore[misc]
    """A decoder's output, for any family: what it would hold beside the states is None."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


class StreamedTarget(TargetModel):
    def __init__(self, weights: TargetWeights, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(weights.empty_model(dtype), device)
        self.weights, self.dtype = weights, dtype
        self.findings += weights.findings

    @torch.inference_mode()
    def run(
        self,
        texts: Sequence[list[int]],
        layers: Collection[int],
        take: Take,
        carry: Carry | None = None,
        progress: Progress = silent,
    ) -> None:
        """Hand each of `layers` to `take`, NORMED last. Deeper layers are not run.

        The `carry` of an earlier run over the same texts continues that run.
        """
        carry = carry or Carry()
        depth = self.depth if NORMED in layers else max(layers) + 1
        batches = _batches(texts)
        tokens = [_padded([texts[index] for index in batch]) for batch in batches]

        def by_text(outputs: Sequence[Any]) -> list[Tensor]:
            rows = {
                index: states[: len(texts[index])]
                for batch, output in zip(batches, outputs, strict=True)
                for index, states in zip(batch, states_of(output, self.hidden_size), strict=True)
            }
            return [rows[index] for index in range(len(texts))]

        self.passes += carry.done < depth
        # Decoding a layer beforehand pays only if it is used more than once.
        lazy = len(batches) == 1
        with self.weights_in_files(), self._uncaching(lazy), spare_threads() as threads:
            for layer in range(carry.done, depth):
                module = self.layers[layer]
                with self.weights.loaded(self.model, module, self.device, lazy=lazy):
                    for number, batch in enumerate(batches):
                        done = layer * len(tokens) + number
                        progress("Running the target, layer by layer", done, depth * len(tokens))
                        threads.adjust()
                        with self._without_padding(module, [len(texts[index]) for index in batch]):
                            self._advance(tokens[number], carry, number)
                carry.done += 1
                if layer in layers:
                    take(layer, by_text(list(carry.outputs.values())))
                carry.after_layer(carry)
            if NORMED in layers:
                outputs = carry.outputs.values()
                take(NORMED, by_text(list(map(self._normed, tokens, outputs))))

    def logits(self, normed: Tensor) -> Iterator[Tensor]:
        """For NORMED states [count, hidden], some rows at a time, scaled and capped as usual."""
        count = max(LOGIT_VALUES // self.model.get_output_embeddings().out_features, 1)
        return map(self._logits, normed.split(count))

    @property
    def has_final_norm(self) -> bool:
        """Whether that alone lies between the last layer's states and the head."""
        decoder: Any = self.decoder
        # As DeepSeek-V4 and Qwen3.8-Flash-Next do.
        mixes_streams = any(getattr(decoder.config, n, 1) > 1 for n in ("hc_mult", "hc_count"))
        return isinstance(getattr(decoder, "norm", None), nn.Module) and not mixes_streams

    @torch.inference_mode()
    def final_norm(self, states: Tensor) -> Tensor:
        """NORMED states from those of the last layer."""
        norm: Any = self.decoder.norm
        with self.weights.loaded(self.model, norm, self.device):
            normed: Tensor = norm(states.to(self.device, self.dtype)).cpu()
        return normed

    def _advance(self, tokens: Tensor, carry: Carry, number: int) -> None:
        layer = self.layers[carry.done]
        forward, shared = layer.forward, carry.shared.setdefault(number, {})

        def answer(*args: Any, **kwargs: Any) -> None:
            stores = {k: v for k, v in kwargs.items() if isinstance(v, MutableMapping)}
            for name, store in stores.items():
                store.update(send_to_device(shared.get(name, {}), self.device))
            carry.outputs[number] = send_to_device(forward(*args, **kwargs), "cpu")
            shared.update({name: send_to_device(dict(v), "cpu") for name, v in stores.items()})
            raise _Answered

        with (
            self._skipping(carry.done, carry.outputs.get(number)),
            _replaced(layer, answer),
            suppress(_Answered),
        ):
            self.decoder(input_ids=tokens.to(self.device), use_cache=False)
        if not is_finite(states_of(carry.outputs[number], self.hidden_size)):
            what = f"The states of the target's layer {carry.done} are not finite"
            raise not_finite(what, self.dtype)

    def _normed(self, tokens: Tensor, output: Any) -> Tensor:
        with self._skipping(self.depth, output):
            decoded = self.decoder(input_ids=tokens.to(self.device), use_cache=False)
        normed: Tensor = decoded.last_hidden_state.cpu()
        return normed

    @torch.inference_mode()
    def _logits(self, normed: Tensor) -> Tensor:
        decoded = _Decoded(last_hidden_state=normed.to(self.device, self.dtype)[None])
        token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        with self.weights_in_files(), _replaced(self.decoder, lambda *_, **__: decoded):
            logits: Tensor = self.model(input_ids=token, use_cache=False).logits[0]
        return logits

    @contextmanager
    def _skipping(self, count: int, output: Any) -> Iterator[None]:
        """The first `count` layers return `output`, whatever they are given."""
        output = send_to_device(output, self.device)
        with ExitStack() as stack:
            for layer in self.layers[:count]:
                stack.enter_context(_replaced(layer, lambda *_, **__: output))
            yield

    @contextmanager
    def _without_padding(self, layer: nn.Module, lengths: list[int]) -> Iterator[None]:
        """Only positions that hold a token are multiplied, where that saves more than it costs."""
        is_token = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        pays = self.device.type == "cpu" and self.dtype == torch.float32 and not is_token.all()

        def product(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if kwargs or len(args) != 1 or args[0].shape[:-1] != is_token.shape:
                return forward(*args, **kwargs)
            return pad_sequence(forward(args[0][is_token]).split(lengths), batch_first=True)

        with ExitStack() as stack:
            for module in layer.modules() if pays else ():
                # A plain MLP goes as a whole, which spares padding its wide inner states.
                parts = {name.partition(".")[0] for name, _ in module.named_parameters()}
                if type(module) is nn.Linear or parts == {"gate_proj", "up_proj", "down_proj"}:
                    stack.enter_context(_replaced(module, partial(product, module.forward)))
            yield

    @contextmanager
    def _uncaching(self, is_read_once: bool) -> Iterator[None]:
        """Of a target too large to be cached, each matrix leaves its pages to the next one.

        A virtual machine can take seconds for each gigabyte of fresh pages.
        """
        with ExitStack() as hooks:
            if is_read_once and self.weights.nbytes > psutil.virtual_memory().total:
                for name, owner, _ in slots(self.model):
                    if type(owner) is nn.Linear and (weight := self.weights.by_name.get(name)):
                        hook = owner.register_forward_hook(lambda *_, w=weight: uncache(w.parts))
                        hooks.enter_context(hook)
            yield

    @contextmanager
    def weights_in_files(self) -> Iterator[None]:
        """Within it the model runs as usual, and reads each matrix anew whenever it is used."""
        with (
            quiet_transformers(),
            self.weights.loaded(self.model, self.model, self.device, lazy=True),
        ):
            yield


@contextmanager
def _replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


def _padded(texts: Sequence[list[int]]) -> Tensor:
    """On the right, where a causal model needs no mask to ignore it."""
    return pad_sequence([torch.tensor(text) for text in texts], batch_first=True)


def _batches(texts: Sequence[list[int]]) -> list[list[int]]:
    """The indices of texts of about one length, longest first."""
    batches: list[list[int]] = []
    for index in sorted(range(len(texts)), key=lambda index: -len(texts[index])):
        width = len(texts[batches[-1][0]]) if batches else 0
        is_close = batches and width - len(texts[index]) <= MOST_PADDING
        if is_close and (len(batches[-1]) + 1) * width <= BATCH_POSITIONS:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches
