"""Serving with LMDeploy."""

from __future__ import annotations

from collections.abc import Iterator

from dflash_forge.core.findings import Finding
from dflash_forge.engines import common_faults as common
from dflash_forge.engines import loading
from dflash_forge.engines.faults import KnownFault, Workaround, as_arguments
from dflash_forge.engines.lmdeploy.config import MODEL
from dflash_forge.engines.serving import Deployment, Serving, cannot_express
from dflash_forge.engines.setup import Setup
from dflash_forge.engines.strict_rules import no_place_for

_CONFIG = "pytorch/config.py"
# The classes that read target_aux_hidden_state_layers.
_TAPPED = {
    *("Qwen3ForCausalLM", "Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration"),
    *("InternS2PreviewForCausalLM", "InternS2PreviewForConditionalGeneration"),
}


def _reads_name(stored: str, name: str) -> bool:
    return stored.removeprefix("model.") == name


def _untapped(setup: Setup) -> str:
    names = setup.target.architectures if setup.target else ()
    return "" if not names or _TAPPED & set(names) else f"this one is {names[0]}"


def _automatic_dtype(stated: str | None) -> str:
    return "bfloat16" if stated == "bfloat16" else "float16"


def _dtypes_differ(setup: Setup) -> str:
    if setup.forced_dtype or not (setup.target and setup.target.dtype) or _is_awq(setup):
        return ""
    drafter, target = map(_automatic_dtype, (setup.spec.get("dtype"), setup.target.dtype))
    return "" if drafter == target else f"{drafter} for the drafter, {target} for the target"


def _is_awq(setup: Setup) -> bool:
    return bool(setup.target and setup.target.quant_method == "awq")


KNOWN_FAULTS = (
    common.no_dflash(fixed="0.18.0", source="pytorch/spec_decode/proposers"),
    loading.files_not_found(
        r"(model\.safetensors|pytorch_model\.bin)(\.index\.json)?",
        "model.safetensors, pytorch_model.bin or their indexes",
        source="pytorch/weight_loader/model_weight_loader.py",
    ),
    loading.names_not_read(
        _reads_name,
        effect="stops",
        does="raises on tensors under other names than its own",
        source=MODEL,
    ),
    no_place_for({"d2t", "t2d"}, source=MODEL, skipped="rotary_emb"),
    loading.mlx_packing(source=MODEL),
    common.own_vocabulary_ignored(source=MODEL),
    common.mask_file_ignored(source=MODEL),
    KnownFault(
        code="engine-target-unsupported",
        effect="stops",
        does="taps only dense Qwen3, the Qwen3.5 family and Intern-S2",
        source="pytorch/spec_decode/base.py",
        holds=_untapped,
        fix="Another engine may be able to tap it.",
    ),
    KnownFault(
        code="engine-dtype",
        effect="stops",
        does="takes each model's dtype from its own config, and passes hidden states on uncast",
        source=_CONFIG,
        holds=_dtypes_differ,
        workaround=lambda setup: Workaround({"--dtype": "bfloat16"}),
    ),
    KnownFault(
        code="engine-dtype",
        effect="risks",
        does="runs an AWQ target in float16 whatever --dtype says, where a drafter can overflow",
        source=_CONFIG,
        holds=_is_awq,
        fix="If nothing is accepted, use a target that runs in bfloat16.",
    ),
)


def _command(deployment: Deployment) -> list[str]:
    command = ["lmdeploy", "serve", "api_server", deployment.target, "--backend", "pytorch"]
    if deployment.target_revision:
        command += ["--revision", deployment.target_revision]
    if deployment.tensor_parallel > 1:
        command += ["--tp", str(deployment.tensor_parallel)]
    return [
        *command,
        *as_arguments(deployment.flags),
        *("--speculative-algorithm", "dflash", "--speculative-draft-model", deployment.drafter),
        *("--speculative-num-draft-tokens", str(deployment.drafts)),
    ]


def _objections(deployment: Deployment) -> Iterator[Finding]:
    if deployment.spec.sample_from_anchor:
        yield cannot_express("LMDeploy", "sample_from_anchor")


SERVING = Serving(
    layout="z-lab",
    draft_tokens=lambda deployment: deployment.drafts,
    command=_command,
    objections=_objections,
    shards=True,
    reads_name=_reads_name,
)
