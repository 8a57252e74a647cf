"""Running a drafter with z-lab's `dflash` package on MLX."""

from __future__ import annotations

import operator
from collections.abc import Iterator

from dflash_forge.core.findings import Finding
from dflash_forge.engines import loading
from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.mlx.config import SOURCE
from dflash_forge.engines.mlx_common import strict_loading
from dflash_forge.engines.serving import Deployment, Serving, cannot_express

# `dflash generate mlx` takes a drafter only as a hub id. This is that command, for a folder.
_WITH_A_FOLDER = (
    "from dflash import cli, model_mlx; "
    "model_mlx.snapshot_download = lambda folder, **_: folder; cli.main()"
)

KNOWN_FAULTS = (
    *strict_loading(source=SOURCE),
    loading.names_not_read(
        operator.eq,
        effect="stops",
        does="raises on tensors under other names than its own",
        source=SOURCE,
    ),
    KnownFault(
        code="engine-quantization",
        effect="stops",
        does="loads only an unquantized drafter",
        source=SOURCE,
        holds=loading.packed(),
        fix="Use the unquantized one; its --draft-bits flag quantizes after loading.",
    ),
    KnownFault(
        code="engine-target-unsupported",
        effect="stops",
        does="rolls back no recurrent layers but those of Qwen3.5 and its successors",
        source=SOURCE,
        holds=lambda s: s.target_is_recurrent and not s.target_type.startswith("qwen3_5"),
        fix="Use another engine for this target.",
    ),
)


def _command(deployment: Deployment) -> list[str]:
    return [
        *("python", "-c", _WITH_A_FOLDER, "generate", "mlx", "--model", deployment.target),
        *("--draft", deployment.drafter, "--block-size", str(deployment.drafts + 1)),
        "Write a Python function that reverses a string.",
    ]


def _objections(deployment: Deployment) -> Iterator[Finding]:
    if deployment.spec.sample_from_anchor:
        yield cannot_express("z-lab's MLX loader", "sample_from_anchor")


SERVING = Serving(
    layout="z-lab",
    draft_tokens=lambda deployment: deployment.drafts + 1,
    command=_command,
    objections=_objections,
)
