"""Loading a drafter strictly: every tensor is used, and none is made up."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor

from dflash_forge.checkpoint.anatomy import PARTS
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core.findings import ForgeError
from dflash_forge.drafters.drafter import mask_file, require_local
from dflash_forge.drafters.model import DraftModel, Vocabulary
from dflash_forge.drafters.reading import Reading
from dflash_forge.drafters.registry import dissect, variant_named
from dflash_forge.targets.formats.safetensors import gather_weights
from dflash_forge.targets.formats.weight import LayoutError
from dflash_forge.targets.quantization import stated_quantization
from dflash_forge.targets.tensors import Reader, read_tensor

# A header gives only the number of blocks. Where no config states their size, it is one of these.
_USUAL_BLOCKS = tuple(2**power for power in range(4, 12))
_VALIDATE = "`dflash-forge validate` shows where the config and the weights disagree."
_USE_UNQUANTIZED = "Measure the unquantized weights; their config holds for these too."


def build_draft_model(config: ResolvedConfig, vocabulary: Vocabulary) -> DraftModel:
    """The variant's model, with fresh weights."""
    variant = variant_named(config.variant_keys.name)
    module = import_module(f"{__package__}.{variant.name}.model")
    model: DraftModel = getattr(module, str(variant.model))(config, vocabulary)
    return model


def require_loadable(reading: Reading) -> list[str]:
    """Refuse, from the header, a drafter that would not load. Gives its parameters' names."""
    checkpoint, config = reading.checkpoint, reading.config
    if checkpoint.opening:
        require_local(checkpoint)
    anatomy = dissect(checkpoint)
    if anatomy.quantization not in (None, "fp8") and checkpoint.format != "gguf":
        raise ForgeError(
            "dtype-unsupported",
            f"{checkpoint.source} is quantized to {anatomy.quantization}, which cannot run here.",
            _USE_UNQUANTIZED,
        )
    with torch.device("meta"):
        drafter = build_draft_model(config, Vocabulary(torch.empty(1), torch.empty(1)))
    needed = drafter.state_dict()
    for name, empty in needed.items():
        if name not in checkpoint.tensors:
            message = f"The config needs {name}, which {checkpoint.source} lacks."
            raise ForgeError("tensor-missing", message, _VALIDATE)
        if (stored := list(checkpoint.tensors[name].shape)) != (shape := list(empty.shape)):
            message = f"The config makes {name} {shape}, but in {checkpoint.source} it is {stored}."
            raise ForgeError("tensor-contradiction", message, _VALIDATE)
    used = {*needed, "embed_tokens.weight", "lm_head.weight", "d2t", "t2d", *anatomy.ignored}
    used.update(drafter.unused_tensors)
    scales = {name.removesuffix("weight") + part for name in used for part in PARTS}
    if unused := checkpoint.tensors.keys() - used - scales:
        raise ForgeError(
            "tensor-unknown",
            f"{checkpoint.source} holds {len(unused)} tensor(s) that this drafter has no place "
            f"for, such as {min(unused)}, so a run would not measure these weights.",
            "Check the config with `dflash-forge validate`, or remove leftover tensors.",
        )
    _mask_row(reading)
    return list(needed)


def load_draft_model(
    reading: Reading,
    target_tables: Callable[[], tuple[Tensor, Tensor]],
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> DraftModel:
    """The frozen drafter. `target_tables` gives the embedding and head, if it lacks its own."""
    checkpoint, config = reading.checkpoint, reading.config

    def take(name: str) -> Tensor | None:
        if name not in checkpoint.tensors:
            return None
        return _dequantized(reading, name).to(device, dtype)

    state = {name: take(name) for name in require_loadable(reading)}
    ids = _token_ids(checkpoint, config).to(device) if "d2t" in checkpoint.tensors else None
    embedding, head = take("embed_tokens.weight"), take("lm_head.weight")
    if embedding is None or head is None:
        its_embedding, its_head = target_tables()
        embedding = its_embedding if embedding is None else embedding
        if head is None:
            head = its_head if ids is None else its_head[ids.to(its_head.device)]
            head = head.to(device, dtype)
    vocabulary = Vocabulary(embedding, head, ids, _mask_row(reading))
    with torch.device("meta"):
        drafter = build_draft_model(config, vocabulary)
    drafter.load_state_dict(state, assign=True)
    return drafter.requires_grad_(False)


def _mask_row(reading: Reading) -> Tensor | None:
    path = reading.mask_file
    return read_mask_row(path, reading.config) if path else None


def _dequantized(reading: Reading, name: str) -> Tensor:
    checkpoint = reading.checkpoint
    names = {name, f"{name}_scale", f"{name}_scale_inv"} & checkpoint.tensors.keys()
    if len(names) == 1:
        return read_tensor(checkpoint.tensors[name])
    parts = (replace(checkpoint.tensors[each], stored_name=each) for each in names)
    stated = stated_quantization(reading.config.values, None)
    quantization = replace(stated, block_sizes=(*stated.block_sizes, *_USUAL_BLOCKS))
    try:
        return gather_weights(parts, quantization)[name].read(Reader("cpu"), torch.float32)
    except LayoutError as cause:
        message = f"{checkpoint.source} cannot be decoded: {cause}."
        raise ForgeError("dtype-unsupported", message, _USE_UNQUANTIZED) from None


def _token_ids(checkpoint: Checkpoint, config: ResolvedConfig) -> Tensor:
    ids = read_tensor(checkpoint.tensors["d2t"]).long()
    if checkpoint.format != "gguf":  # GGUF stores ids; safetensors, offsets from the row
        ids = ids + torch.arange(len(ids))
    if ids.min() < 0 or ids.max() >= config.vocab_size:
        raise ForgeError(
            "tensor-contradiction",
            f"d2t in {checkpoint.source} points outside the target's vocabulary.",
            "d2t must hold offsets: target id = row + d2t[row].",
        )
    return ids


def mask_file_token(checkpoint: Checkpoint) -> int | None:
    """The token that a mask_embedding.pt beside the weights stands for, if it says."""
    path = mask_file(checkpoint)
    return _read_mask_file(path)[1] if path else None


def read_mask_row(path: Path, config: ResolvedConfig) -> Tensor:
    row, token = _read_mask_file(path)
    if row.numel() != config.hidden_size:
        raise _invalid_mask(path, f"holds {row.numel()} values, not {config.hidden_size}")
    if token not in (None, config.mask_token_id):
        raise _invalid_mask(
            path,
            f"is for mask token {token}, but the config says {config.mask_token_id}",
            "Set mask_token_id to the file's; vLLM refuses the pair otherwise.",
        )
    return row.detach().flatten()


def _read_mask_file(path: Path) -> tuple[Tensor, int | None]:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        saved = saved if isinstance(saved, dict) else {"embedding": saved}
        token = saved.get("mask_token_id")
        return torch.as_tensor(saved["embedding"]), None if token is None else int(token)
    except Exception:  # a damaged pickle can raise anything
        raise _invalid_mask(path, "is damaged, or is not a plain `embedding` tensor") from None


def _invalid_mask(path: Path, cause: str, fix: str = "Fetch or save it again.") -> ForgeError:
    return ForgeError("mask-embedding-invalid", f"{path} {cause}.", fix)
