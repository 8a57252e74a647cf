"""vLLM's faults in finding and loading a drafter's weights."""

from __future__ import annotations

from dflash_forge.core.findings import listed
from dflash_forge.engines import common_faults as common
from dflash_forge.engines import loading
from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.setup import Setup
from dflash_forge.engines.vllm.faults import FIRST, MODEL

_DFLASH2 = "model_executor/models/qwen3_dflash2.py"
# Other classes may have parameters that we do not know.
_PLAIN_CLASSES = {"DFlashDraftModel", "DFlash2DraftModel", "DFlashSpeculator"}


def _has_tensor(setup: Setup, part: str) -> bool:
    return bool(setup.weights and any(part in name for name in setup.weights.checkpoint.tensors))


def _is_plain(setup: Setup) -> bool:
    return bool(_PLAIN_CLASSES & set(setup.effective.get("architectures") or ()))


def _training_only(setup: Setup) -> str:
    names = setup.anatomy.ignored if setup.anatomy and _is_plain(setup) else ()
    return listed([name for name in names if not name.endswith("rotary_emb.inv_freq")])


def _has_unknown_tensors(setup: Setup) -> bool:
    findings = setup.anatomy.findings if setup.anatomy and _is_plain(setup) else ()
    may_be_cache_scales = _has_tensor(setup, ".k_scale")
    return any(found.code == "tensor-unknown" for found in findings) and not may_be_cache_scales


def _quantized(pattern: str, what: str, fixed: str | None, source: str) -> KnownFault:
    return KnownFault(
        code="engine-quantization",
        since=FIRST,
        fixed=fixed,
        effect="stops",
        does=f"cannot load a drafter with quantized {what}",
        source=source,
        holds=loading.packed(pattern),
        fix="A drafter that keeps them unquantized loads.",
    )


LOADER_FAULTS = (
    *loading.globbed_files(source="model_executor/model_loader/default_loader.py", pickles=True),
    loading.names_not_read(
        lambda stored, name: stored == name or name == "t2d",
        effect="stops",
        does="strips no prefix, and raises on tensors under other names than its own",
        source=MODEL,
    ),
    KnownFault(
        code="engine-tensor-names",
        effect="stops",
        does="raises on tensors that only training needs",
        source=MODEL,
        holds=_training_only,
        fix="`dflash-forge export` leaves them out.",
    ),
    KnownFault(
        code="tensor-unknown",
        effect="stops",
        does="raises on tensors that the drafter's class has no parameter for",
        source=MODEL,
        holds=_has_unknown_tensors,
        fix="Save the drafter without them, or use another engine.",
    ),
    KnownFault(
        code="engine-too-old",
        since=FIRST,
        fixed="0.25.0",
        effect="stops",
        does="has no parameter for attention sinks",
        source=MODEL,
        holds=lambda setup: _has_tensor(setup, "attention_sink_bias"),
    ),
    KnownFault(
        code="engine-too-old",
        since=FIRST,
        fixed="0.28.0",
        effect="stops",
        does="does not know encoder.fc as a name for fc",
        source=MODEL,
        holds=lambda setup: _has_tensor(setup, "encoder.fc."),
    ),
    common.mask_file_ignored(since=FIRST, fixed="0.25.0", source=MODEL),
    loading.mlx_packing(source="model_executor/layers/quantization/__init__.py"),
    loading.quantized_unseen(since=FIRST, fixed="0.31.0", source=MODEL),
    _quantized(r"\.(o|gate|up|down)_proj$", "MLP or output projections", "0.22.0", MODEL),
    _quantized(r"\.(q|k|v|qkv)_proj$", "attention weights", "0.31.0", MODEL),
    _quantized(r"^lm_head$", "output rows", "0.31.0", MODEL),
    _quantized(r"\.kernel_projection$", "convolution weights", "0.31.0", _DFLASH2),
    _quantized(r"\.hidden_projection$", "selector weights", None, _DFLASH2),
)
