"""Serving with mlx-vlm."""

from __future__ import annotations

from collections.abc import Iterator

from dflash_forge.config.model import SLIDING
from dflash_forge.core.findings import Finding
from dflash_forge.engines import common_faults as common
from dflash_forge.engines import loading
from dflash_forge.engines.faults import KnownFault, Workaround
from dflash_forge.engines.mlx_common import strict_loading
from dflash_forge.engines.mlx_vlm import dspark
from dflash_forge.engines.mlx_vlm.config import DFLASH
from dflash_forge.engines.serving import Deployment, Serving, cannot_express
from dflash_forge.engines.setup import Setup

_LOADER = "utils.py"
# The folders of models/ whose language model takes capture_layer_ids, or inherits that.
_TAPPED = (
    *("deepseek_v4", "deepseek_v41", "gemma4", "gemma4_unified", "glm_moe_dsa", "inkling2"),
    *("kimi_k3", "laguna", "lfm2", "lfm2_vl", "llama", "minicpm5_moe", "minimax_m3_vl"),
    *("mistral3", "mistral4", "mistral_large4", "muse_glimmer", "nanbeige", "nemotron_h"),
    *("qwen3", "qwen3_5", "qwen3_5_moe", "qwen4_exp", "ricursive"),
)


def _reads_name(stored: str, name: str) -> bool:
    return stored.removeprefix("model.") in (name, f"{name}.weight")


def _loses_causality(setup: Setup) -> bool:
    """Its DFlash 2 class refuses causal layers, and one flag cannot describe mixed ones."""
    value = setup.effective.value
    all_slide = set(value("layer_types") or ()) == {SLIDING} and not value("conv_kernel_size")
    return all_slide and setup.spec.is_causal is None and not any(value("is_causal"))


def _foreign_packing(setup: Setup) -> str:
    return "" if loading.packed(scheme="mlx")(setup) else loading.packed()(setup)


KNOWN_FAULTS = (
    common.no_dflash(fixed="0.5.0", source="speculative/drafters"),
    *(
        dspark.only_without_head(fault) if fault.code == "engine-tensor-names" else fault
        for fault in strict_loading(
            source=_LOADER, optional=("embed_tokens", "attention_sink_bias")
        )
    ),
    *dspark.HEAD_FAULTS,
    loading.names_not_read(
        _reads_name,
        effect="stops",
        does="raises on tensors under other names than its own",
        source=_LOADER,
    ),
    KnownFault(
        code="engine-differs",
        effect="weakens",
        does="makes sliding layers causal only if the config says is_causal",
        source=DFLASH,
        holds=_loses_causality,
        workaround=lambda setup: Workaround(keys={"is_causal": True}),
    ),
    KnownFault(
        code="engine-not-verified",
        effect="risks",
        does="converts some other tools' quantized weights, which was not checked for drafters",
        source=_LOADER,
        holds=_foreign_packing,
        fix="Use the unquantized drafter, or one that MLX quantized.",
    ),
    KnownFault(
        code="engine-target-unknown",
        effect="risks",
        does="has no model of this type that hands out hidden states, unless under another name",
        source="speculative/dflash.py",
        holds=lambda s: s.target_type.removesuffix("_text") not in ("", *_TAPPED) and s.target_type,
        fix="z-lab's MLX loader (mlx) can tap any layer.",
    ),
)


def _command(deployment: Deployment) -> list[str]:
    return [
        *("mlx_vlm.server", "--model", deployment.target, "--draft-model", deployment.drafter),
        *("--draft-kind", "dflash", "--draft-block-size", str(deployment.drafts + 1)),
    ]


def _objections(deployment: Deployment) -> Iterator[Finding]:
    if deployment.spec.sample_from_anchor and not deployment.spec.variant_keys.anchor_keys:
        yield cannot_express("mlx-vlm", "sample_from_anchor without a Markov head")


SERVING = Serving(
    layout="z-lab",
    draft_tokens=lambda deployment: deployment.drafts + 1,
    command=_command,
    objections=_objections,
    reads_name=_reads_name,
)
