"""How vLLM is asked to write a target's hidden states to files."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

# Without it only the prompt's states are written. vLLM has it from 0.24.0.
REQUEST = {"kv_transfer_params": {"include_output_tokens": True}}


def launch_arguments(
    target: str, revision: str | None, layers: Sequence[int], folder: Path, longest: int, gpus: int
) -> list[str]:
    """`layers` are zero-based outputs. vLLM counts the embedding as 0, so it takes one more."""
    speculative = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {
            "hf_config": {"eagle_aux_hidden_state_layer_ids": [layer + 1 for layer in layers]}
        },
    }
    transfer = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": str(folder)},
    }
    arguments = ["vllm", "serve", target, "--host", "127.0.0.1"]
    if revision:
        arguments += ["--revision", revision]
    if gpus > 1:  # heads divide by a power of two, and pipelines do not pass these states on
        arguments += ["--tensor-parallel-size", str(1 << (gpus.bit_length() - 1))]
    # The states are cached like keys and values, so a full-length context would not fit.
    arguments += ["--max-model-len", str(longest), "--no-enable-chunked-prefill"]
    # From 0.28 to 0.34 it is on for hybrid targets, and then needs chunked prefill.
    arguments += ["--no-enable-prefix-caching"]
    arguments += ["--speculative-config", json.dumps(speculative)]
    return [*arguments, "--kv-transfer-config", json.dumps(transfer)]
