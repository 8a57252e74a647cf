"""Everything that decides whether an engine can serve a drafter, as far as it is known."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy, find_linear
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.model import StatedConfig
from dflash_forge.engines.effective import EffectiveConfig
from dflash_forge.targets.facts import TargetFacts

# The long spelling of each flag, and each environment variable. A switch has the value None.
Flags = Mapping[str, str | None]

_RECURRENT_LAYERS = {"linear_attention", "mamba"}
_RECURRENT_MODELS = ("qwen3_5", "qwen3_next", "nemotron_h", "kimi_linear", "falcon_h1")


@dataclass(frozen=True)
class Launch:
    """How the server is started."""

    drafts: int | None = None  # for each step, without the anchor
    flags: Flags = field(default_factory=dict)
    tensor_parallel: int | None = None  # where no flag gives it


@dataclass(frozen=True)
class Weights:
    checkpoint: Checkpoint
    # Every file in the folder that the engine is given. None where that is not known.
    folder: frozenset[str] | None = None

    @classmethod
    def found(cls, checkpoint: Checkpoint | None, config: Path | None) -> Weights | None:
        """An engine is given the config's folder, so only weights in it are judged as files."""
        if checkpoint is None:
            return None
        with contextlib.suppress(OSError):
            if config and checkpoint.folder and config.parent.samefile(checkpoint.folder):
                return cls(checkpoint, frozenset(path.name for path in checkpoint.folder.iterdir()))
        return cls(checkpoint)

    @cached_property
    def quantized(self) -> dict[str, str]:
        """The scheme of each quantized linear layer."""
        tensors = self.checkpoint.tensors if self.checkpoint.format != "gguf" else {}
        names = sorted({name.rpartition(".")[0] for name in tensors})
        layers = {name: find_linear(tensors, name) for name in names}
        return {name: layer.scheme for name, layer in layers.items() if layer and layer.scheme}


@dataclass(frozen=True)
class Setup:
    """The conditions in an engine's file name these attributes."""

    effective: EffectiveConfig  # the config, as the engine's newest release reads it
    spec: StatedConfig
    anatomy: Anatomy | None = None
    weights: Weights | None = None
    target: TargetFacts | None = None
    launch: Launch | None = None  # None where the launch line is not known

    def value(self, name: str) -> Any:
        return self.effective.value(name)

    def config(self, path: str) -> Any:
        return self.effective.get(path)

    def true_value(self, name: str) -> Any:
        """What the weights show, or failing that what the config says."""
        shown = self.anatomy.variant_shapes if self.anatomy else {}
        return shown.get(name, self.spec.get(name))

    def reads(self, name: str) -> bool:
        """Whether the engine, with this drafter, has any notion of a field."""
        return name in self.effective.values

    def key_of(self, name: str) -> str | None:
        """The config key from which the newest release takes a field."""
        return self.effective.values[name].key if self.reads(name) else None

    def has_flag(self, name: str) -> bool:
        return self.launch is not None and name in self.launch.flags

    def flag(self, name: str) -> str | None:
        return self.launch.flags.get(name) if self.launch else None

    def number(self, name: str) -> int | None:
        return flag_number(self.flag(name))

    @property
    def drafts(self) -> int | None:
        if self.launch and self.launch.drafts is not None:
            return self.launch.drafts
        return self.spec.drafts_per_step if self.spec.block_size else None

    @property
    def tensor_parallel(self) -> int:
        stated = self.number("--tensor-parallel-size") or self.number("--tp-size")
        return stated or (self.launch and self.launch.tensor_parallel) or 1

    @property
    def is_dflash2(self) -> bool:
        return bool(self.value("selector_rank"))

    @property
    def has_mixed_layers(self) -> bool:
        return len(set(self.value("layer_types") or ())) > 1

    @property
    def has_non_causal_layer(self) -> bool:
        return not all(self.value("is_causal") or ())

    @property
    def tensors(self) -> Collection[str]:
        return self.weights.checkpoint.tensors if self.weights else ()

    @property
    def forced_dtype(self) -> str | None:
        """The type that --dtype asks for, as a config spells it."""
        dtype = (self.flag("--dtype") or "auto").lower()
        return {"auto": None, "half": "float16", "float": "float32"}.get(dtype, dtype)

    @property
    def target_type(self) -> str:
        return (self.target.model_type or "") if self.target else ""

    @property
    def target_is_recurrent(self) -> bool:
        """Whether some of the target's layers keep a state in place of keys and values."""
        kinds = self.target.layer_types if self.target else ()
        return bool(_RECURRENT_LAYERS & set(kinds)) or self.target_type.startswith(
            _RECURRENT_MODELS
        )

    def quantized(self, pattern: str = "") -> dict[str, str]:
        """The scheme of each quantized linear layer whose name has the pattern."""
        layers = self.weights.quantized if self.weights else {}
        return {name: scheme for name, scheme in layers.items() if re.search(pattern, name)}

    def served_positions(self, flag: str) -> int | None:
        """The context that a flag asks for, or else the target's."""
        if self.number(flag) or not self.target:
            return self.number(flag)
        return scaled_positions(self.target.max_position_embeddings, self.target.rope_scaling)


def as_arguments(flags: Flags) -> list[str]:
    return [word for flag, value in flags.items() for word in (flag, value) if word is not None]


def flag_number(value: str | None) -> int | None:
    """A flag's value, also in the forms 32k (thousands) and 32K (times 1,024)."""
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([kKmM]?)", value or "")
    units = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
    return int(float(match[1]) * units[match[2]]) if match else None


def scaled_positions(positions: int | None, scaling: Mapping[str, Any] | None) -> int | None:
    """The context that a config describes: a factor counts unless the length already has it."""
    factor = (scaling or {}).get("factor")
    if not (positions and scaling and isinstance(factor, int | float) and 1 < factor < 2**20):
        return positions
    if "original_max_position_embeddings" in scaling or scaling.get("rope_type") == "llama3":
        return positions
    return int(positions * factor)
