"""Loading a drafter strictly: every tensor is used, and none is made up."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from dflash_forge.checkpoint.linears import PARTS
from dflash_forge.checkpoint.table import MASK_FILE, Checkpoint
from dflash_forge.config.model import DrafterSpec
from dflash_forge.findings import ForgeError
from dflash_forge.io import files
from dflash_forge.runtime.tensors import read_tensor
from dflash_forge.variants.dflash.model import Drafter
from dflash_forge.variants.registry import dissect

_FP8_BLOCK = 128


def load_drafter(
    checkpoint: Checkpoint,
    spec: DrafterSpec,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Drafter:
    """The frozen drafter. It still has to `borrow` the target's embedding and head."""
    anatomy = dissect(checkpoint)
    if anatomy.quantization not in (None, "fp8") and checkpoint.format != "gguf":
        raise ForgeError(
            "dtype-unsupported",
            f"{checkpoint.source} is quantized to {anatomy.quantization}, which cannot run here.",
            "Measure the unquantized weights; their config holds for these too.",
        )
    with torch.device("meta"):
        drafter = Drafter(spec)
    drafter.configure(spec)  # RoPE's frequencies were made on the meta device too
    unused = set(checkpoint.tensors) - {*anatomy.ignored, "t2d"}

    def take(name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        _check_shape(checkpoint, name, shape)
        unused.difference_update({name, *(name.removesuffix("weight") + part for part in PARTS)})
        return _dequantized(checkpoint, name).to(device, dtype)

    state = {name: take(name, tuple(empty.shape)) for name, empty in drafter.state_dict().items()}
    drafter.load_state_dict(state, assign=True)
    if anatomy.has_embedding:
        drafter.embedding = take("embed_tokens.weight")
    if anatomy.has_lm_head:
        drafter.head = take("lm_head.weight")
    if "d2t" in unused:
        unused.remove("d2t")
        drafter.token_ids = _token_ids(checkpoint, spec).to(device)
    if unused:
        raise ForgeError(
            "tensor-unknown",
            f"{checkpoint.source} holds {len(unused)} tensor(s) that this drafter has no place "
            f"for, such as {min(unused)}, so a run would not measure these weights.",
            "Check the config with `dflash-forge validate`, or remove leftover tensors.",
        )
    if checkpoint.folder and files.occupied(checkpoint.folder / MASK_FILE):
        drafter.mask_row = read_mask_row(checkpoint.folder / MASK_FILE, spec).to(device, dtype)
    return drafter.requires_grad_(False)


def _check_shape(checkpoint: Checkpoint, name: str, shape: tuple[int, ...] | None) -> None:
    fix = "`dflash-forge validate` shows where the config and the weights disagree."
    if name not in checkpoint.tensors:
        raise ForgeError(
            "tensor-missing", f"The config needs {name}, which {checkpoint.source} lacks.", fix
        )
    if shape not in (None, stored := checkpoint.tensors[name].shape):
        raise ForgeError(
            "tensor-contradiction",
            f"The config makes {name} {list(shape or ())}, "
            f"but in {checkpoint.source} it is {list(stored)}.",
            fix,
        )


def _dequantized(checkpoint: Checkpoint, name: str) -> Tensor:
    weight = read_tensor(checkpoint.tensors[name])
    stored = checkpoint.tensors.get(f"{name}_scale") or checkpoint.tensors.get(f"{name}_scale_inv")
    if stored is None:
        return weight
    scale = read_tensor(stored).float()
    scale = scale if scale.dim() == 2 else scale.reshape(-1, 1)
    for axis, (size, count) in enumerate(zip(weight.shape, scale.shape, strict=True)):
        if count not in (1, size):
            if count != -(-size // _FP8_BLOCK):
                raise ForgeError(
                    "dtype-unsupported",
                    f"The scales of {name} in {checkpoint.source} are not one for each tensor, "
                    f"row or block of {_FP8_BLOCK}.",
                    "Measure the unquantized weights; their config holds for these too.",
                )
            scale = scale.repeat_interleave(_FP8_BLOCK, axis).narrow(axis, 0, size)
    return weight * scale


def _token_ids(checkpoint: Checkpoint, spec: DrafterSpec) -> Tensor:
    ids = read_tensor(checkpoint.tensors["d2t"]).long()
    if checkpoint.format != "gguf":  # GGUF stores ids; safetensors, offsets from the row
        ids = ids + torch.arange(len(ids))
    if ids.min() < 0 or (spec.vocab_size and ids.max() >= spec.vocab_size):
        raise ForgeError(
            "tensor-contradiction",
            f"d2t in {checkpoint.source} points outside the target's vocabulary.",
            "d2t must hold offsets: target id = row + d2t[row].",
        )
    return ids


def mask_file_token(checkpoint: Checkpoint) -> int | None:
    """The token that a mask_embedding.pt beside the weights stands for, if it says."""
    path = checkpoint.folder and checkpoint.folder / MASK_FILE
    return _read_mask_file(path)[1] if path and files.occupied(path) else None


def read_mask_row(path: Path, spec: DrafterSpec) -> Tensor:
    row, token = _read_mask_file(path)
    if row.numel() != spec.hidden_size:
        raise _invalid_mask(path, f"holds {row.numel()} values, not {spec.hidden_size}")
    if token not in (None, spec.mask_token_id):
        raise _invalid_mask(
            path,
            f"is for mask token {token}, but the config says {spec.mask_token_id}",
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
