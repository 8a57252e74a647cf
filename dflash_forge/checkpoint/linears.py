"""A linear layer's dimensions, however its weight is quantized or packed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dflash_forge.checkpoint.table import Tensor

# Every tensor that a linear layer may own, besides its bias.
PARTS = (
    *("weight", "weight_packed", "qweight"),
    *("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale", "scales"),
    *("input_scale", "input_global_scale", "weight_shape", "weight_zero_point", "weight_g_idx"),
    *("biases", "qzeros", "g_idx"),
)
FLOAT_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}

_PACKED_BITS = (2, 3, 4, 5, 6, 8)


@dataclass(frozen=True)
class Linear:
    tensor: Tensor
    rows: int
    columns: int  # as stored; packed weights hold several inputs in each
    scheme: str | None = None  # None for plain floats
    slot_bits: int | None = None  # the width of a stored column, if the weight is packed
    groups: int | None = None  # scales in each row, if there is one for each group of inputs

    def bits_for(self, inputs: int) -> int | None:
        """The bits for each packed weight if the layer has this many inputs."""
        slot = self.slot_bits or 1
        return next((b for b in _PACKED_BITS if -(-inputs * b // slot) == self.columns), None)

    def takes(self, inputs: int) -> bool:
        return self.bits_for(inputs) is not None if self.slot_bits else self.columns == inputs


def find_linear(tensors: dict[str, Tensor], name: str) -> Linear | None:
    """None if the layer has no two-dimensional weight."""
    parts = {part: tensors[f"{name}.{part}"] for part in PARTS if f"{name}.{part}" in tensors}
    weight = parts.get("weight_packed") or parts.get("qweight") or parts.get("weight")
    if weight is None or len(weight.shape) != 2:
        return None
    rows, columns = weight.shape
    scales = parts.get("weight_scale") or parts.get("scales")
    grid = scales.shape if scales and len(scales.shape) == 2 else None
    if "qweight" in parts:
        # Both store the transpose. GPTQ packs the inputs; AWQ packs the outputs.
        if grid is None:
            return None
        if grid[1] == columns:
            return Linear(weight, columns, rows, "gptq", 32, grid[0])
        return Linear(weight, grid[1], rows, "awq")
    groups = grid[1] if grid and grid[1] > 1 else None
    if weight.dtype == "U8" and scales:
        scheme = "mxfp4" if scales.dtype in ("U8", "F8_E8M0") else "nvfp4"
        return Linear(weight, rows, columns, scheme, 8, groups)
    if weight.dtype in ("I32", "U32"):
        scheme = "mlx" if "scales" in parts else "packed-int"
        return Linear(weight, rows, columns, scheme, 32, groups)
    if weight.dtype in FLOAT_DTYPES:
        return Linear(weight, rows, columns)
    scheme = "fp8" if weight.dtype.startswith("F8") else weight.dtype.lower()
    return Linear(weight, rows, columns, "int8" if scheme == "i8" else scheme)


def width_ratio(wide: Linear, narrow: Linear) -> int | None:
    """How many times more inputs one packed layer has than another; None if that is not certain.

    A packed width depends on the bits for each weight, so the scales must tell the same story.
    """
    ratio, rest = divmod(wide.columns, narrow.columns or 1)
    if wide.scheme != narrow.scheme or rest:
        return None
    if wide.groups and narrow.groups and wide.groups != ratio * narrow.groups:
        return None
    return ratio


def fp8_config(tensors: dict[str, Tensor], linears: dict[str, Linear]) -> dict[str, Any] | None:
    """The `quantization_config` that FP8 scales imply: one for each tensor, or 128 x 128 blocks."""
    fp8 = {name: linear for name, linear in linears.items() if linear.scheme == "fp8"}
    static = any(f"{name}.input_scale" in tensors for name in fp8)
    config: dict[str, Any] = {
        "quant_method": "fp8",
        "activation_scheme": "static" if static else "dynamic",
        "ignored_layers": [name for name in linears if name not in fp8],
    }

    def scale_shape(name: str) -> tuple[int, ...] | None:
        return tensors[name].shape if name in tensors else None

    if all(scale_shape(f"{name}.weight_scale") in ((), (1,)) for name in fp8):
        return config
    if all(
        scale_shape(f"{name}.weight_scale_inv") == (-(-layer.rows // 128), -(-layer.columns // 128))
        for name, layer in fp8.items()
    ):
        return {**config, "weight_block_size": [128, 128]}
    return None
