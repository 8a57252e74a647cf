"""The faults of llama.cpp's converter and loader."""

from __future__ import annotations

from dflash_forge.engines import loading
from dflash_forge.engines.faults import KnownFault

KNOWN_FAULTS = (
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
