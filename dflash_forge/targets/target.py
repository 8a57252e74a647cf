"""A target: its facts, and on first use its weights, its tokenizer and its model."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_forge.checkpoint.open import local_copy
from dflash_forge.checkpoint.values import fingerprint
from dflash_forge.core import hub
from dflash_forge.core.findings import Finding, ForgeError, warning
from dflash_forge.core.progress import Progress, silent
from dflash_forge.targets.cpu import lay_out_for_blocks
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.folder import cached_parts, is_gguf, part_names
from dflash_forge.targets.machine import Machine, PlacementOptions, out_of_memory_advice
from dflash_forge.targets.model import TargetModel, load_model
from dflash_forge.targets.placement import Placement, Planner
from dflash_forge.targets.size import TargetSize
from dflash_forge.targets.stored import StoredTarget, is_here, open_stored, use_the_base
from dflash_forge.targets.streamed import StreamedTarget
from dflash_forge.targets.tensors import Reader
from dflash_forge.targets.tokenizer import load_tokenizer
from dflash_forge.targets.weights import TargetWeights, quiet_transformers

# A chat, because some chat models are lost in plain text; and an answer with little to choose.
_QUESTION = "Count to eight in words, then name the days of the week."
_ANSWER = (
    "One, two, three, four, five, six, seven, eight. "
    "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday."
)
SCORED_TOKENS = 24  # at the end of the answer
# Guessing evenly scores 1. Models that work score near 0.1, and broken ones 1 or more.
_WORST_SHARE = 0.5


class Target:
    """Planning reads only headers. Anything else downloads what the hub cache lacks."""

    def __init__(self, facts: TargetFacts, progress: Progress = silent) -> None:
        self.facts, self.progress = facts, progress

    def planner(self, options: PlacementOptions) -> Planner:
        """For the memory that is free now."""
        return Planner(self._size, options, Machine.here())

    @contextmanager
    def load(self, placement: Placement) -> Iterator[TargetModel]:
        """The model, checked, for the length of the block; then its memory is freed."""
        with quiet_transformers():
            with out_of_memory_advice():
                model = self._checked_model(placement)
            try:
                yield model
            finally:
                vars(model).clear()
                gc.collect()
                if placement.gpus:  # else it may open one
                    torch.cuda.empty_cache()

    def streamed(self, placement: Placement) -> StreamedTarget:
        return StreamedTarget(self.weights, placement.home, placement.dtype)

    @cached_property
    def stored(self) -> StoredTarget:
        """Its files, on this machine."""
        if all(isinstance(hub.locate(name), Path) for name in self.facts.sources):
            return self._headers
        if not is_here(self.facts):
            _ = self._planned_weights  # what cannot run is refused before its download
        return open_stored(self.facts, partial(_downloaded, progress=self.progress))

    @cached_property
    def weights(self) -> TargetWeights:
        return self._planned_weights if self.stored is self._headers else TargetWeights(self.stored)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.stored)

    def tables(self) -> tuple[Tensor, Tensor]:
        """The embedding and the output head, decoded anew. One tensor twice if they are tied."""
        weights, reader = self.weights, Reader("cpu")
        tables = {
            name: weights.by_name[name].read_or_map(reader, weights.stored_dtype)
            for name in {weights.embedding, weights.head}
        }
        return tables[weights.embedding], tables[weights.head]

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.stored.checkpoint, self.stored.adapter)

    @cached_property
    def samples(self) -> tuple[str, ...]:
        """Digests that survive transformers' renaming and casting: copies have one in common.

        There are none where loading changes the values, by decoding them or adding an adapter.
        """
        with suppress(ForgeError):  # a family that does not run here
            weights = self.weights
            if not (weights.quantized or weights.adapted or self.facts.is_gguf):
                return tuple(_digest(weights.sampled, x) for x in (torch.bfloat16, torch.float16))
        return ()

    @cached_property
    def easy_text(self) -> list[int]:
        """Text that any language model predicts. Empty where a toy tokenizer spells it out."""
        tokenizer, facts = self.tokenizer, self.facts
        with quiet_transformers():
            if not SCORED_TOKENS < len(tokenizer(_ANSWER).input_ids) < len(_ANSWER) / 2:
                return []
            tokens = _as_chat(tokenizer) or list(tokenizer(f"{_QUESTION}\n{_ANSWER}").input_ids)
        fits = len(tokens) <= (facts.max_position_embeddings or len(tokens))
        return tokens if fits and max(tokens) < facts.vocab_size else []

    def easy_loss(self, logits: Tensor) -> float:
        """`logits` are those of the last SCORED_TOKENS + 1 of `easy_text`, or of more."""
        answer = torch.tensor(self.easy_text[-SCORED_TOKENS:], device=logits.device)
        return float(F.cross_entropy(logits[-SCORED_TOKENS - 1 : -1].float(), answer))

    def check_loss(self, logits: Tensor) -> list[Finding]:
        """Refuses a target that fails on `easy_text`, if decoding it here may be to blame."""
        facts, loss, even = self.facts, self.easy_loss(logits), math.log(logits.shape[-1])
        if loss <= _WORST_SHARE * even or math.isnan(loss):  # NaN has a finding of its own
            return []
        message = (
            f"{facts.name} cannot predict simple built-in text: its loss is {loss:.1f}, where a "
            f"working model has under 2 and guessing {even:.1f}."
        )
        if facts.model is None and (self.weights.quantized or facts.adapter or facts.is_gguf):
            message += " It is damaged, quantized too hard, or not decoded here as in its server."
            raise ForgeError("target-garbled", message, use_the_base(facts))
        step = "download it again" if facts.model is None else "check its weights and its tokenizer"
        fix = f"Unless it is untrained, {step}: no figure here says anything of the drafter."
        return [warning("target-garbled", message, fix)]

    @cached_property
    def _headers(self) -> StoredTarget:
        return open_stored(self.facts)

    @cached_property
    def _planned_weights(self) -> TargetWeights:
        return TargetWeights(self._headers)

    @cached_property
    def _size(self) -> TargetSize:
        return TargetSize.of(self._planned_weights)

    def _checked_model(self, placement: Placement) -> TargetModel:
        loaded = load_model(
            self.weights,
            placement.dtype,
            placement.home,
            placement.device_map,
            packed=placement.packed,
            progress=self.progress,
        )
        lay_out_for_blocks(loaded, loaded.get_output_embeddings())
        return self._checked(TargetModel(loaded, placement.home))

    def _checked(self, model: TargetModel) -> TargetModel:
        model.findings += self.weights.findings
        if self.easy_text:
            with torch.inference_mode():
                tokens, keep = torch.tensor([self.easy_text]), SCORED_TOKENS + 1
                logits = model.forward(tokens, model.new_cache(), 0, keep)[0]
            model.findings += self.check_loss(logits)
        return model


def _digest(samples: list[Tensor], dtype: torch.dtype) -> str:
    """Whatever their names and order, and however often a tied one occurs."""
    rounded = {each.to(dtype).float().numpy().tobytes() for each in samples}
    return sha256(b"".join(sorted(rounded))).hexdigest()


def _downloaded(name: str, progress: Progress) -> Path:
    place = hub.locate(name)
    if isinstance(place, hub.Repo) and is_gguf(place):
        return cached_parts(place) or local_copy(name, progress, only=part_names(place.path))
    return local_copy(name, progress)


def _as_chat(tokenizer: Any) -> list[int] | None:
    messages = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
    with suppress(Exception):  # there is no template, or it raises what it likes
        return list(tokenizer.apply_chat_template(messages, continue_final_message=True).input_ids)
    return None
