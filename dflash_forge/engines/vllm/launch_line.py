"""vLLM's launch line, from engine/arg_utils.py and utils/argparse_utils.py."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from dflash_forge.core.findings import Finding
from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.launch_syntax import (
    LaunchSyntax,
    Speculation,
    Switch,
    is_variable,
    refused,
    whole_number,
)
from dflash_forge.engines.setup import Flags, Setup
from dflash_forge.engines.vllm.faults import MODEL, needs_v2_runner

_CONFIG = "--speculative-config"
_COUNT = "num_speculative_tokens"
_SHORTHANDS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": _COUNT}
_REMOVED = ("--speculative-model", "--num-speculative-tokens")
_OF_ONE_DRAFTER = re.compile(
    "revision|code_revision|subfolder|quantization|parallel_drafting|speculative_token_tree"
    "|index_share_for_mtp_iteration|num_speculative_tokens_per_batch_size|tensor_parallel_size"
    "|(prompt_lookup|suffix_decoding|dspark|xpress)_.*"
)
_CAUSAL_ONLY_AT_FIRST = ("FLASHINFER", "TRITON_ATTN")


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


def _speculation(flags: Flags) -> Speculation:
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


def _switch(flags: Flags, drafter: str, drafts: int) -> Switch:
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


def _has_stages(setup: Setup) -> bool:
    return (setup.number("--pipeline-parallel-size") or 1) > 1


def _needs_non_causal(setup: Setup) -> bool:
    return not all(setup.effective.value("is_causal") or ())


def _draft_backend(setup: Setup) -> str:
    named = _settings(setup.launch.flags).get("attention_backend") if setup.launch else None
    return str(named).upper()


def _quantizes_drafter(setup: Setup) -> bool:
    asked = setup.launch and _settings(setup.launch.flags).get("quantization")
    return bool(asked) and not setup.spec.quantization_config


def _target_backend(setup: Setup) -> str:
    named = setup.flag("--attention-backend") or setup.flag("--attention-config.backend")
    return str(named).upper()


def _asks_for_v1_runner(setup: Setup) -> bool:
    return setup.flag("VLLM_USE_V2_MODEL_RUNNER") == "0"


_WITHOUT_V1 = "Remove VLLM_USE_V2_MODEL_RUNNER=0."
FLAG_FAULTS = (
    KnownFault(
        code="launch-flag-refused",
        since="0.20.0",
        fixed="0.30.0",
        effect="stops",
        does="cannot draft with DFlash under --pipeline-parallel-size",
        source="v1/worker/gpu/model_runner.py",
        holds=_has_stages,
        fix="Or split the target with --tensor-parallel-size alone.",
    ),
    KnownFault(
        code="launch-flag-refused",
        since="0.30.0",
        effect="risks",
        does="passes taps between pipeline stages only for targets that opt in, and Qwen3.5, "
        "Qwen3.6 and Kimi-K2.5 do not",
        source="v1/worker/gpu/spec_decode/eagle/eagle3_utils.py",
        holds=_has_stages,
        fix="If it raises at start, replace --pipeline-parallel-size by --tensor-parallel-size.",
    ),
    KnownFault(
        code="launch-flag-refused",
        since="0.20.0",
        fixed="0.24.0",
        effect="risks",
        does="has no attention backend for a non-causal drafter with a quantized KV cache, but "
        "for FlashAttention 3 with fp8 on Hopper GPUs",
        source="v1/attention/backends/flash_attn.py",
        holds=lambda s: (
            _needs_non_causal(s)
            and (s.flag("--kv-cache-dtype") or "auto") not in ("auto", "float16", "bfloat16")
        ),
        fix="Or remove --kv-cache-dtype.",
    ),
    KnownFault(
        code="launch-flag-refused",
        since="0.20.0",
        fixed="0.21.0",
        effect="stops",
        does="gives the drafter the target's attention backend, and this one is causal only",
        source="v1/spec_decode/dflash.py",
        holds=lambda s: _needs_non_causal(s) and _target_backend(s) in _CAUSAL_ONLY_AT_FIRST,
        fix="Or use --attention-backend FLASH_ATTN.",
    ),
    KnownFault(
        code="launch-flag-refused",
        since="0.20.0",
        fixed="0.21.0",
        effect="stops",
        does="gives the drafter the target's attention backend, and this one is for MLA only",
        source="v1/spec_decode/dflash.py",
        holds=lambda setup: "MLA" in _target_backend(setup),
        fix="Or remove --attention-backend.",
    ),
    KnownFault(
        code="launch-flag-refused",
        since="0.20.0",
        fixed="0.29.0",
        effect="stops",
        does="cannot quantize a drafter as it loads",
        source="model_executor/model_loader/weight_utils.py",
        holds=_quantizes_drafter,
        fix=f"Or remove quantization from {_CONFIG}.",
    ),
    KnownFault(
        code="launch-flag-refused",
        since="0.29.0",
        fixed="0.31.0",
        effect="risks",
        does="reads the attention weights of a drafter that it quantized as a plain matrix",
        source=MODEL,
        holds=_quantizes_drafter,
        fix=f"Or remove quantization from {_CONFIG}.",
    ),
    KnownFault(
        code="launch-flag-refused",
        since="0.26.0",
        until="0.34.0",
        effect="risks",
        does="refuses a mix of sliding and full layers in its V1 model runner, and there runs "
        "DFlash 2 without its selector or refuses it",
        source="config/vllm.py",
        holds=lambda s: needs_v2_runner(s) and _asks_for_v1_runner(s),
        fix=_WITHOUT_V1,
    ),
    KnownFault(
        code="rope-mrope",
        since="0.29.0",
        until="0.34.0",
        effect="stops",
        does="still refuses mrope_section in its V1 model runner, which the line asks for",
        source="v1/spec_decode/llm_base_proposer.py",
        holds=lambda s: s.effective.value("mrope_section") and _asks_for_v1_runner(s),
        fix=_WITHOUT_V1,
    ),
    KnownFault(
        code="launch-flag-refused",
        since="0.34.0",
        effect="stops",
        does="has no V1 model runner, which the line asks for",
        source="platforms/interface.py",
        holds=_asks_for_v1_runner,
        fix=_WITHOUT_V1,
    ),
    KnownFault(
        code="launch-flag-refused",
        since="0.21.0",
        fixed="0.24.0",
        effect="stops",
        does="has only causal attention in the backend that the line gives the drafter",
        source="v1/attention/backend.py",
        holds=lambda s: _needs_non_causal(s) and _draft_backend(s) in _CAUSAL_ONLY_AT_FIRST,
        fix=f"Or set attention_backend to FLASH_ATTN in {_CONFIG}.",
    ),
)

SYNTAX = LaunchSyntax(
    programs=(
        "vllm serve",
        "vllm.entrypoints.openai.api_server",
        "vllm.entrypoints.cli.main serve",
    ),
    image=r"(^|/)vllm/vllm-openai",
    entrypoint=r"vllm",
    flags={
        "--model": (),
        "--revision": (),
        "--config": (),
        "--dtype": (),
        "--max-model-len": (),
        "--max-num-seqs": (),
        "--max-num-batched-tokens": (),
        "--kv-cache-dtype": (),
        "--trust-remote-code": (),
        "--attention-backend": (),
        "--attention-config": ("-ac",),
        "--tensor-parallel-size": ("-tp",),
        "--pipeline-parallel-size": ("-pp",),
        _CONFIG: ("-sc",),
    },
    target="--model",
    follows_verifier=True,
    context="--max-model-len",
    tensor_parallel="--tensor-parallel-size",
    settings_file="--config",
    count=_COUNT,
    speculation=_speculation,
    switch=_switch,
)
