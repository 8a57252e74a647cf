"""The faults of llama.cpp's converter and loader."""

from __future__ import annotations

from dflash_forge.engines import loading
from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.setup import Setup


def _fork_architecture(setup: Setup) -> str:
    checkpoint = setup.weights.checkpoint if setup.weights else None
    if checkpoint is None or checkpoint.format != "gguf":
        return ""
    name = checkpoint.metadata.get("general.architecture", "dflash")
    return "" if name == "dflash" else f"this file has {name}, as its forks write it"


KNOWN_FAULTS = (
    KnownFault(
        code="engine-layout",
        effect="stops",
        does="loads a DFlash drafter only under the architecture dflash",
        source="src/llama-arch.cpp",
        holds=_fork_architecture,
        fix="Convert it with `dflash-forge export`.",
    ),
    loading.files_not_found(
        r"model.*\.safetensors", "model*.safetensors", source="conversion/base.py"
    ),
    loading.names_not_read(
        lambda stored, name: stored.removeprefix("model.") in (name, f"{name}.weight"),
        effect="stops",
        does="cannot convert tensors under other names than its own",
        source="conversion/qwen.py",
    ),
    KnownFault(
        code="engine-cannot-express",
        effect="stops",
        does="has no attention biases in a drafter",
        source="src/models/dflash.cpp",
        holds=lambda setup: bool(setup.anatomy and setup.anatomy.attention_bias),
        fix="Use another engine.",
    ),
)
