"""A PEFT adapter's config: which model it changes, and by how much."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dflash_forge.config.values import FLAG, NUMBER, OBJECT, TEXT
from dflash_forge.core import files
from dflash_forge.core.findings import ForgeError

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

# These ways to start training change the base's weights too, and the adapter does not hold that.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_NOT_A_SUM = ("alora_invocation_tokens", "layer_replication", "use_qalora", "arrow_config")


@dataclass(frozen=True)
class Adapter:
    base: str  # what `load_target` takes
    alpha: float = 8
    alpha_by_module: dict[str, float] = field(default_factory=dict)  # by a pattern for its end
    rank_stabilized: bool = False
    transposed: bool = False  # GPT-2 stores its matrices [in, out]
    obstacle: str | None = None  # why it cannot be added to its base, if it cannot

    def scale(self, module: str, rank: int) -> float:
        patterns = self.alpha_by_module.items()
        alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        return float(next(alphas, self.alpha) / (rank**0.5 if self.rank_stabilized else rank))


def read_adapter(config: dict[str, Any], file: str, folder: Path | None = None) -> Adapter:
    """A relative path to the base is tried from the adapter's `folder` first."""
    stated = {key: value for key, value in config.items() if value not in (None, "")}

    def read(kind: Any, key: str, default: Any) -> Any:
        return kind.read(stated.get(key, default), key, file)

    base = read(TEXT, "base_model_name_or_path", "")
    if not base:
        raise base_not_found(file, "it names none")
    if folder and files.occupied(folder / base):
        base = str((folder / base).absolute())
    elif "revision" in stated and not files.occupied(Path(base)):
        base += "@" + read(TEXT, "revision", "")
    alphas = read(OBJECT, "alpha_pattern", {})
    return Adapter(
        base,
        read(NUMBER, "lora_alpha", 8),
        {key: NUMBER.read(value, "alpha_pattern", file) for key, value in alphas.items()},
        read(FLAG, "use_rslora", False),
        read(FLAG, "fan_in_fan_out", False),
        _obstacle(stated),
    )


def base_not_found(file: str, cause: str) -> ForgeError:
    return ForgeError(
        "adapter-base-missing",
        f"The base model of {file} cannot be read: {cause.rstrip('.')}.",
        "Set base_model_name_or_path there to the base's hub id or folder.",
    )


def _obstacle(config: dict[str, Any]) -> str | None:
    kind, start = config.get("peft_type", "LORA"), str(config.get("init_lora_weights")).lower()
    if str(kind).upper() != "LORA":
        return f"it is a {kind} adapter, and only LoRA and DoRA are applied here"
    if start.startswith(_CHANGES_BASE):
        return f"its training ({start}) changed the base's weights too"
    used = [key for key in _NOT_A_SUM if config.get(key)]
    return f"it sets {used[0]}, which is not applied here" if used else None
