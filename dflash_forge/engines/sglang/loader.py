"""SGLang's faults in finding and loading a drafter's weights.

Its loader passes over every tensor that it has no parameter for, and never asks whether each
parameter was filled. A tensor that it cannot place leaves random weights and no error.
"""

from __future__ import annotations

import re

from dflash_forge.engines import common_faults as common
from dflash_forge.engines import loading
from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.setup import Setup
from dflash_forge.engines.sglang.faults import FIRST, MODEL

_QUANTIZED_FC = loading.packed(r"^(encoder\.)?fc$")


def _builds_quantized_fc(setup: Setup) -> bool:
    """Nemotron 3.5's drafter, LiLiCorr, and a quantized drafter with its own head."""
    get = setup.effective.get
    own_head = setup.effective.value("has_own_lm_head") and get("quantization_config")
    is_lilicorr = "LiLiCorrDraftModel" in (get("architectures") or ())
    return bool(setup.effective.value("has_embed_tokens") or own_head or is_lilicorr)


def _left_unquantized(setup: Setup) -> str:
    """Its layers have bare names such as o_proj, which an exclusion by path never matches."""
    if not setup.weights or not setup.quantized(r"_proj$") or _builds_quantized_fc(setup):
        return ""
    settings = setup.effective.get("quantization_config") or {}
    entries = re.findall(r"'([^']*)'", str(settings))
    if any(
        "proj" in entry and not re.search("layers|attn|mlp|projection", entry) for entry in entries
    ):
        return ""  # this exclusion may match a bare name
    quantized = setup.quantized()
    layers = (name.rpartition(".")[0] for name in setup.weights.checkpoint.tensors)
    plain = [name for name in layers if name.endswith("_proj") and name not in quantized]
    return f"{plain[0]} is not quantized" if plain else ""


def reads_name(stored: str, name: str) -> bool:
    """The encoder's aliases are looked up without the prefix being taken off."""
    return stored == name or (stored == f"model.{name}" and not name.startswith("encoder."))


LOADER_FAULTS = (
    *loading.globbed_files(source="srt/model_loader/loader.py", pickles=True),
    loading.names_not_read(
        reads_name,
        effect="ruins",
        does="skips tensors under other names than its own, and serves random weights",
        source=MODEL,
    ),
    KnownFault(
        code="engine-too-old",
        since=FIRST,
        fixed="0.5.18",
        effect="ruins",
        does="skips encoder.fc, and serves a random fc",
        source=MODEL,
        holds=lambda s: s.weights and "encoder.fc.weight" in s.weights.checkpoint.tensors,
    ),
    KnownFault(
        code="engine-cannot-express",
        effect="ruins",
        does="skips the d2t table, so it cannot serve a reduced draft vocabulary",
        source=MODEL,
        holds=lambda setup: bool(setup.anatomy and setup.anatomy.draft_vocab_size),
        fix="Serve the drafter with vLLM.",
    ),
    common.own_vocabulary_ignored(source=MODEL),
    common.mask_file_ignored(
        since=FIRST, fixed="0.5.20", source="srt/speculative/dflash_worker_v2.py"
    ),
    loading.mlx_packing(source=MODEL),
    loading.quantized_unseen(since=FIRST, source=MODEL),
    KnownFault(
        code="engine-quantization",
        effect="ruins",
        does="builds fc unquantized, so it serves a random fc for a packed one, and an FP8 one "
        "without its scale",
        source=MODEL,
        holds=lambda setup: not _builds_quantized_fc(setup) and _QUANTIZED_FC(setup),
        fix="Quantize the drafter with fc left out, or serve it with vLLM.",
    ),
    KnownFault(
        code="engine-quantization",
        since=FIRST,
        fixed="0.5.19",
        effect="ruins",
        does="builds the fc of Nemotron 3.5's drafter unquantized",
        source=MODEL,
        holds=lambda setup: setup.effective.value("has_embed_tokens") and _QUANTIZED_FC(setup),
    ),
    KnownFault(
        code="engine-quantization",
        effect="ruins",
        does="builds DFlash 2's convolutions and selector unquantized, and cannot fill them",
        source=MODEL,
        holds=loading.packed(r"\.(kernel|hidden)_projection$"),
        fix="Quantize the drafter with kernel_projection and hidden_projection left out.",
    ),
    KnownFault(
        code="engine-quantization",
        since="0.5.15",
        effect="ruins",
        does="builds every projection of a quantized drafter quantized, whatever paths the config "
        "excludes, and leaves the unquantized ones unfilled",
        source=MODEL,
        holds=_left_unquantized,
        fix="Quantize all of the layers' projections or none, or serve the drafter with vLLM.",
    ),
    KnownFault(
        code="engine-quantization",
        since=FIRST,
        fixed="0.5.15",
        effect="ruins",
        does="builds a drafter's layers unquantized, and cannot fill them from quantized weights",
        source=MODEL,
        holds=loading.packed(r"_proj$"),
        fix="Or use the unquantized drafter.",
    ),
)
