"""What the tensor shapes say about a drafter, however its weights are quantized or packed."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from dflash_forge.checkpoint.table import Checkpoint, Tensor
from dflash_forge.core.findings import Finding, ForgeError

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
class Geometry:
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    intermediate_size: int
    num_taps: int


@dataclass(frozen=True)
class Anatomy:
    """Everything a header can tell. `None` means that no tensor shows the value."""

    variant: str
    geometry: Geometry | None = None  # None outside the DFlash family
    attention_bias: bool = False
    attention_sink_bias: bool = False
    has_embedding: bool = False
    has_lm_head: bool = False
    vocab_size: int | None = None  # rows of a tensor that spans the target's vocabulary
    draft_vocab_size: int | None = None  # rows of a reduced output head
    variant_shapes: dict[str, Any] = field(default_factory=dict)  # by the variant's own fields
    dtype: str | None = None  # of the unquantized weights, as a config spells it
    quantization: str | None = None  # fp8, int4, nvfp4, ...
    quantization_config: dict[str, Any] | None = None  # where the scales imply one
    ignored: tuple[str, ...] = ()  # training-only tensors, by normalised name
    findings: tuple[Finding, ...] = ()
    source: str | None = field(default=None, compare=False)  # the checkpoint's name, for advice
    unexplained: tuple[str, ...] = ()  # tensors that its variant's known layout does not have
    renamed: dict[str, str] = field(default_factory=dict)  # a trainer's names, and the usual ones
    fork_layout: bool = False  # a GGUF file for a fork of llama.cpp
    settings: dict[str, Any] = field(default_factory=dict, compare=False)  # that a trainer saved
    is_copy: dict[str, bool] = field(default_factory=dict)  # of the target's, by compared table

    @property
    def own_tables(self) -> tuple[str, ...]:
        """Those that it holds, less any that were found to be copies of the target's."""
        held = {"embed_tokens": self.has_embedding, "lm_head": self.has_lm_head}
        return tuple(name for name in held if held[name] and not self.is_copy.get(name))

    @property
    def config_values(self) -> dict[str, Any]:
        """The config fields that the shapes settle. None is a feature that is shown to be off."""
        if self.geometry is None:
            return {}
        values = asdict(self.geometry) | self.variant_shapes
        del values["num_taps"]
        values["attention_bias"] = self.attention_bias
        values["attention_sink_bias"] = self.attention_sink_bias or None
        values["draft_vocab_size"] = self.draft_vocab_size
        seen = ("vocab_size", "dtype", "quantization_config")
        return values | {name: value for name in seen if (value := getattr(self, name))}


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


class Shapes:
    """Asks a table for shapes, and remembers which, so that the rest show as unexplained."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tensors = checkpoint.tensors
        self.source = checkpoint.source
        self.explained: set[str] = set()
        self.linears: dict[str, Linear] = {}
        self.absent: str | None = None  # the tensor whose absence ended the reading

    def has_linear(self, name: str) -> bool:
        return any(f"{name}.{part}" in self.tensors for part in PARTS)

    def shape(self, name: str, rank: int) -> tuple[int, ...]:
        if name not in self.tensors:
            raise self.missing(name)
        shape = self.tensors[name].shape
        if len(shape) != rank or 0 in shape:
            raise self.contradiction(
                f"{name} has shape {list(shape)}, not {rank} dimension(s) of positive length"
            )
        self.explained.add(name)
        return shape

    def expect(self, name: str, *expected: int) -> None:
        if (shape := self.shape(name, len(expected))) != expected:
            raise self._mismatch(name, shape, expected)

    def linear(self, name: str) -> Linear:
        linear = find_linear(self.tensors, name)
        if linear is None and not self.has_linear(name):
            raise self.missing(f"{name}.weight")
        if linear is None or not linear.rows or not linear.columns:
            raise self.contradiction(f"{name} has no weight matrix of a known layout")
        self.explained.update(f"{name}.{part}" for part in PARTS)
        self.linears[name] = linear
        return linear

    def expect_linear(self, name: str, rows: int, inputs: int) -> None:
        linear = self.linear(name)
        if linear.rows != rows or not linear.takes(inputs):
            raise self._mismatch(f"{name}.weight", linear.tensor.shape, (rows, inputs))

    def divide(self, total: int, unit: int, what: str, unit_name: str) -> int:
        if total % unit:
            raise self.contradiction(f"{what} ({total}) is not a multiple of {unit_name} ({unit})")
        return total // unit

    def missing(self, name: str) -> ForgeError:
        self.absent = name
        return ForgeError(
            "tensor-missing",
            f"{self.source} looks like a DFlash drafter but lacks {name}.",
            "Use the whole checkpoint: fetch every shard, or save it again in full.",
        )

    def contradiction(self, cause: str) -> ForgeError:
        return ForgeError(
            "tensor-contradiction",
            f"The tensors of {self.source} contradict each other: {cause}.",
            "Save it again from one model, with any tensor-parallel or FSDP pieces merged. "
            "If an engine loads it as it is, it has a layout that dflash-forge does not know.",
        )

    def _mismatch(self, name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> ForgeError:
        return self.contradiction(
            f"{name} has shape {list(shape)} where the others imply {list(expected)}"
        )
