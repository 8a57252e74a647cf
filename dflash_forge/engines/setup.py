"""Everything that decides whether an engine can serve a drafter, as far as it is known."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy, find_linear
from dflash_forge.checkpoint.table import Checkpoint, Tensor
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


@dataclass(frozen=True)
class Setup:
    effective: EffectiveConfig  # the config, as the engine's newest release reads it
    stated: StatedConfig
    anatomy: Anatomy | None = None
    weights: Weights | None = None
    target: TargetFacts | None = None
    launch: Launch | None = None  # None where the launch line is not known

    def value(self, name: str) -> Any:
        return self.effective.value(name)

    def config(self, path: str) -> Any:
        return self.effective.get(path)

    @property
    def shapes(self) -> Mapping[str, Any]:
        """The variant's own fields, as the weights show them."""
        return self.anatomy.variant_shapes if self.anatomy else {}

    def true_value(self, name: str) -> Any:
        """What the weights show, or failing that what the config says."""
        return self.shapes.get(name, self.stated.get(name))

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

    def flag_text(self, name: str) -> str:
        """All that the line says of a flag that takes JSON, or its keys one by one after a dot."""
        flags = self.launch.flags.items() if self.launch else ()
        return " ".join(f"{key}={value}" for key, value in flags if key.partition(".")[0] == name)

    def number(self, name: str) -> int | None:
        return flag_number(self.flag(name))

    @property
    def drafts(self) -> int | None:
        if self.launch and self.launch.drafts is not None:
            return self.launch.drafts
        return self.stated.drafts_per_step if self.stated.block_size else None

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
    def own_method(self) -> str:
        return "dspark" if self.stated.variant_keys.head_size_key else "dflash"

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.weights.checkpoint.tensors if self.weights else {}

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
        is_listed = self.target and _RECURRENT_LAYERS.intersection(self.target.layer_types)
        return bool(is_listed) or self.target_type.startswith(_RECURRENT_MODELS)

    @cached_property
    def quantized(self) -> dict[str, str]:
        """The scheme of each quantized linear layer."""
        if not self.weights or self.weights.checkpoint.format == "gguf":
            return {}
        names = sorted({name.rpartition(".")[0] for name in self.tensors})
        layers = {name: find_linear(self.tensors, name) for name in names}
        return {name: layer.scheme for name, layer in layers.items() if layer and layer.scheme}

    def context_past(self, positions: int | None, flag: str) -> int | None:
        """The context that a flag asks for, or else the target's, if it is longer than that."""
        served, target = self.number(flag), self.target
        if target and not served:
            served = scaled_positions(target.max_position_embeddings, target.rope_scaling)
        return served if positions and served and positions < served else None


class NotKnown(Exception):
    """What was asked of a PartialSetup depends on a part that it lacks."""


class PartialSetup(Setup):
    """Without the drafter's files. A part that it lacks is unknown, not absent."""

    @classmethod
    def of(cls, target: TargetFacts | None, launch: Launch | None) -> Setup:
        return cls(None, None, target=target, launch=launch)  # type: ignore[arg-type]

    def __getattribute__(self, name: str) -> Any:
        found = super().__getattribute__(name)
        if found is None and name in Setup.__dataclass_fields__:
            raise NotKnown(name)
        return found

    def has_flag(self, name: str) -> bool:
        if name.isupper() and not super().has_flag(name):
            raise NotKnown(name)  # a log shows no environment, and a line not all of it
        return super().has_flag(name)

    def flag(self, name: str) -> str | None:
        return super().flag(name) if self.has_flag(name) else None


def as_flags(table: Mapping[str, Any]) -> Flags:
    """From a data file, where a switch has the value true."""
    return {name: None if value is True else str(value) for name, value in table.items()}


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


def finds_tensor(
    stored: str,
    name: str,
    *,
    prefix: str = "",  # may come before the plain name
    suffix: str = "",  # may come after it
    unprefixed: str | None = None,  # names that start so are found only without the prefix
    unknown: str | None = None,  # names that start so are not found at all
    skipped: str | None = None,  # a tensor that it does not look for
) -> bool:
    """Whether a loader takes the tensor stored under one name for that of the plain `name`."""
    if unknown and name.startswith(unknown):
        return False
    prefix = "" if unprefixed and name.startswith(unprefixed) else prefix
    return name == skipped or stored.removeprefix(prefix) in (name, name + suffix)
