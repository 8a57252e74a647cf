"""Faults of weight loaders: which files they find, and which tensors they have a place for."""

from __future__ import annotations

import re
from collections.abc import Callable

from dflash_forge.checkpoint.open import STANDARD_NAMES
from dflash_forge.core.findings import listed
from dflash_forge.engines.faults import Effect, KnownFault
from dflash_forge.engines.setup import Setup

_SINGLE, _INDEX = STANDARD_NAMES
_EXPORT = "`dflash-forge export` writes a folder that it loads."


def files_not_found(pattern: str, wanted: str, *, source: str, pickles: str = "") -> KnownFault:
    """The loader needs a file whose name has `pattern`; `wanted` puts that in words.

    It also takes a bare state dict whose name has the pattern `pickles`.
    """

    def misnamed(setup: Setup) -> str:
        weights = setup.weights
        if not weights or not weights.folder or weights.checkpoint.format == "gguf":
            return ""
        own = [path.name for path in (*weights.checkpoint.files, weights.checkpoint.index) if path]
        names = pickles if weights.checkpoint.is_state_dict else pattern
        found = any(re.fullmatch(names, name) for name in own)
        return "" if found else f"the weights are in {listed(own)}"

    return KnownFault(
        code="engine-files",
        effect="stops",
        does=f"looks for weights only in {wanted}",
        source=source,
        holds=misnamed,
        fix=f"Rename the weights to {_SINGLE}. {_EXPORT}",
    )


def standard_names_only() -> KnownFault:
    """For every loader that is transformers' from_pretrained."""
    pattern = "|".join(map(re.escape, STANDARD_NAMES))
    wanted = f"{_SINGLE} or its index"
    return files_not_found(pattern, wanted, source="transformers' modeling_utils.py")


def globbed_files(*, source: str, pickles: bool = False) -> tuple[KnownFault, ...]:
    """vLLM and SGLang load every *.safetensors file, or those that the index lists."""

    def strays(setup: Setup) -> str:
        weights = setup.weights
        if not weights or not weights.folder or _INDEX in weights.folder:
            return ""
        others = weights.folder - {path.name for path in weights.checkpoint.files}
        found = [name for name in others if re.fullmatch(r"[^.].*\.safetensors", name)]
        return f"here also {listed(sorted(found))}" if found else ""

    def index_differs(setup: Setup) -> bool:
        weights = setup.weights
        if not weights or _INDEX not in (weights.folder or ()):
            return False
        return not weights.checkpoint.index or weights.checkpoint.index.name != _INDEX

    return (
        files_not_found(
            r"[^.].*\.safetensors",
            "*.safetensors" + ", or a bare state dict in *.bin or *.pt" * pickles,
            source=source,
            pickles=r"[^.].*\.(bin|pt)" * pickles,
        ),
        KnownFault(
            code="engine-files",
            effect="risks",
            does="loads every .safetensors file in the folder as part of the drafter",
            source=source,
            holds=strays,
            fix="Move the other files out of the folder.",
        ),
        KnownFault(
            code="engine-files",
            effect="risks",
            does=f"loads the files that {_INDEX} lists, not the weights that were checked",
            source=source,
            holds=index_differs,
            fix="Delete the index if it is left from other weights, or else check those.",
        ),
    )


def names_not_read(
    is_read: Callable[[str, str], bool], *, effect: Effect, does: str, source: str
) -> KnownFault:
    """`is_read` takes a tensor's name in the file and its plain name."""

    def misnamed(setup: Setup) -> str:
        if not setup.weights or setup.weights.checkpoint.format == "gguf":
            return ""
        if not setup.anatomy or not setup.anatomy.geometry:
            return ""  # another class may have other names
        wrong = [
            tensor.stored_name
            for name, tensor in setup.weights.checkpoint.tensors.items()
            if name not in setup.anatomy.ignored and not is_read(tensor.stored_name, name)
        ]
        return listed(wrong, most=2)

    return KnownFault(
        code="engine-tensor-names", effect=effect, does=does, source=source, holds=misnamed,
        fix=_EXPORT,
    )  # fmt: skip


def packed(pattern: str = "", scheme: str | None = None) -> Callable[[Setup], str]:
    """A test for quantized linear layers whose names have the pattern. It names the first."""

    def first(setup: Setup) -> str:
        found = (item for item in setup.quantized(pattern).items() if scheme in (None, item[1]))
        return next((f"{name} is {kind}" for name, kind in found), "")

    return first


def mlx_packing(*, source: str) -> KnownFault:
    return KnownFault(
        code="engine-quantization",
        effect="stops",
        does="has no loader for weights that MLX quantized",
        source=source,
        holds=packed(scheme="mlx"),
        fix="Use the unquantized drafter.",
    )


def quantized_unseen(*, since: str, fixed: str | None = None, source: str) -> KnownFault:
    return KnownFault(
        code="engine-quantization",
        since=since,
        fixed=fixed,
        effect="risks",
        does="cannot load every layer of a drafter quantized, and only the weights show which are",
        source=source,
        holds=lambda setup: setup.weights is None and bool(setup.spec.quantization_config),
        fix="Give `dflash-forge validate` the --weights.",
    )


def quantization_unchecked(*, source: str) -> KnownFault:
    return KnownFault(
        code="engine-not-verified",
        effect="risks",
        does="leaves quantized weights to transformers, which was not checked for drafters",
        source=source,
        holds=packed(),
        fix="Use the unquantized drafter, or serve with vLLM.",
    )
