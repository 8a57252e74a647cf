"""vLLM's launch line, from engine/arg_utils.py and utils/argparse_utils.py."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dflash_forge.core.findings import Finding
from dflash_forge.engines.conditions import predicate
from dflash_forge.engines.launch_syntax import (
    Speculation,
    Switch,
    is_variable,
    refused,
    whole_number,
)
from dflash_forge.engines.setup import Flags, Setup

_CONFIG = "--speculative-config"
_COUNT = "num_speculative_tokens"
_SHORTHANDS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": _COUNT}
_REMOVED = ("--speculative-model", "--num-speculative-tokens")
_OF_ONE_DRAFTER = re.compile(
    "revision|code_revision|subfolder|quantization|parallel_drafting|speculative_token_tree"
    "|index_share_for_mtp_iteration|num_speculative_tokens_per_batch_size|tensor_parallel_size"
    "|(prompt_lookup|suffix_decoding|dspark|xpress)_.*"
)
# Without it only the prompt's states are written. vLLM has it from 0.24.0.
EXTRACTION_REQUEST = {"kv_transfer_params": {"include_output_tokens": True}}


def _dotted(flags: Flags) -> list[str]:
    return [name for name in flags if name.startswith(f"{_CONFIG}.")]


def _json_or_text(text: str | None) -> Any:
    try:
        return json.loads(re.sub(r"(:\s*)(\$\w+|\$\{\w+\})", r'\1"\2"', text or ""))
    except (ValueError, RecursionError):
        return text


def _stated_settings(flags: Flags) -> dict[str, Any] | None:
    """Dotted flags replace the whole JSON object. None if it is no object."""
    dotted = {name.partition(".")[2]: _json_or_text(flags[name]) for name in _dotted(flags)}
    settings = dotted or _json_or_text(flags.get(_CONFIG, "{}"))
    if not isinstance(settings, dict):
        return None
    return {key.replace("-", "_"): value for key, value in settings.items()}


def _settings(flags: Flags) -> dict[str, Any]:
    shorthands = {key: flags[name] for name, key in _SHORTHANDS.items() if name in flags}
    return (_stated_settings(flags) or {}) | shorthands


def speculation(flags: Flags) -> Speculation:
    settings = _settings(flags)
    method, model, revision = (
        str(settings[key]) if settings.get(key) else None for key in ("method", "model", "revision")
    )
    return Speculation(
        method=method,
        # Without a method, it looks for the word in the drafter's path.
        is_dflash=method in ("dflash", "dspark") if method else "dflash" in (model or "").lower(),
        drafter=model or flags.get(_REMOVED[0]),
        drafter_revision=revision,
        drafts=whole_number(settings.get(_COUNT)),
        faults=tuple(_refusals(flags, settings)),
    )


def _refusals(flags: Flags, settings: dict[str, Any]) -> Iterator[Finding]:
    stated = _stated_settings(flags)
    if stated is None and not is_variable(flags[_CONFIG]):
        yield refused(
            f"The value of {_CONFIG} is not a JSON object: {flags[_CONFIG]}",
            "Put it in single quotes, with double quotes inside. If the line has them, your shell "
            'took them: save the line in a file, and pass --command "$(cat FILE)".',
        )
    for name in (name for name in _REMOVED if name in flags):
        yield refused(f"No vLLM release with DFlash has {name}.", f"Use {_CONFIG}.")
    for name, key in _SHORTHANDS.items():
        if name in flags and key in (stated or ()):
            yield refused(f"vLLM refuses {name} beside {key} in {_CONFIG}.", "Keep one of them.")
    if settings.get("model") and _COUNT not in settings:
        yield refused(
            f"vLLM needs {_COUNT}; it does not read the drafter's block_size.",
            f"Add it to {_CONFIG}: one less than block_size.",
        )
    if "tensor_parallel_size" in settings:
        message = f"vLLM refuses tensor_parallel_size inside {_CONFIG}."
        yield refused(message, "Call it draft_tensor_parallel_size.")
    if _splits_otherwise(flags, settings):
        message = "vLLM refuses a draft_tensor_parallel_size other than 1 or the target's."
        yield refused(message, "Remove it.")


def _splits_otherwise(flags: Flags, settings: dict[str, Any]) -> bool:
    size = whole_number(settings.get("draft_tensor_parallel_size"))
    targets = whole_number(flags.get("--tensor-parallel-size", 1))
    return targets is not None and size not in (None, 1, targets)


def switch(flags: Flags, drafter: str, drafts: int) -> Switch:
    former, own = _settings(flags), {"method": "dflash", "model": drafter, _COUNT: drafts}
    dropped = [
        key
        for key, value in former.items()
        if key not in own and (_OF_ONE_DRAFTER.fullmatch(key) or is_variable(value))
    ]
    if _splits_otherwise(flags, former):
        dropped.append("draft_tensor_parallel_size")
    kept = {key: value for key, value in former.items() if key not in (*own, *dropped)}
    return Switch(
        {_CONFIG: json.dumps(own | kept, ensure_ascii=False)},
        dropped=(*_dotted(flags), *_SHORTHANDS, *_REMOVED),
        dropped_settings=tuple(dropped),
    )


def extraction_arguments(
    target: str, revision: str | None, layers: Sequence[int], folder: Path, longest: int, gpus: int
) -> list[str]:
    """Start a server that writes the states of the target's `layers` to files.

    `layers` are zero-based outputs. vLLM counts the embedding as 0, so it takes one more.
    """
    speculative = {
        "method": "extract_hidden_states",
        _COUNT: 1,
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
    arguments += [_CONFIG, json.dumps(speculative)]
    return [*arguments, "--kv-transfer-config", json.dumps(transfer)]


def _line_settings(setup: Setup) -> dict[str, Any]:
    return _settings(setup.launch.flags) if setup.launch else {}


@predicate
def draft_backend(setup: Setup) -> str:
    return str(_line_settings(setup).get("attention_backend")).upper()


@predicate
def target_backend(setup: Setup) -> str:
    named = setup.flag("--attention-backend") or setup.flag("--attention-config.backend")
    return str(named).upper()


@predicate
def quantizes_drafter(setup: Setup) -> bool:
    return bool(_line_settings(setup).get("quantization")) and not setup.spec.quantization_config


def _own_method(setup: Setup) -> str:
    return "dspark" if setup.spec.variant_keys.head_size_key else "dflash"


@predicate
def other_method(setup: Setup) -> str:
    stated = str(_line_settings(setup).get("method"))
    return f"the line says {stated}" if {stated, _own_method(setup)} == {"dflash", "dspark"} else ""


@predicate
def flags_with_own_method(setup: Setup) -> Flags:
    if setup.has_flag(f"{_CONFIG}.method"):
        return {f"{_CONFIG}.method": _own_method(setup)}
    try:
        settings = {**json.loads(setup.flag(_CONFIG) or "{}"), "method": _own_method(setup)}
    except (ValueError, TypeError):  # it holds a shell variable
        settings = {"method": _own_method(setup)}
    return {_CONFIG: json.dumps(settings, ensure_ascii=False)}
