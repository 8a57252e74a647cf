"""Small drafter folders that differ in file names, tensor names and packing."""

from dataclasses import dataclass, field

from tests.support.checkpoints import drafter_shapes, write_sparse
from tests.support.export import drafter_config
from tests.support.validate import write_config

NAMES, PACKING, FILES = "engine-tensor-names", "engine-quantization", "engine-files"
_ENCODER = {
    "fc.weight": "encoder.fc.weight",
    "hidden_norm.weight": "encoder.output_norm_enc.weight",
}
_TARGET = {
    "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "dtype": "bfloat16",
    "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 12, "vocab_size": 256,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
    "max_position_embeddings": 4096,
}  # fmt: skip


@dataclass(frozen=True)
class Case:
    fails: dict = field(default_factory=dict)  # engine to code: it raises, or leaves a parameter
    prefix: str = ""
    renamed: dict = field(default_factory=dict)
    extra: dict = field(default_factory=dict)
    packed: tuple = ()  # the ends of the names of 4-bit layers
    file: str = "model.safetensors"


_MLP = ("gate_proj", "up_proj", "down_proj")
CASES = {
    "plain": Case(),
    "model prefix": Case({"vllm": NAMES}, prefix="model."),
    "compiled": Case(dict.fromkeys(("vllm", "sglang", "z-lab"), NAMES), prefix="_orig_mod."),
    "trainer prefix": Case(dict.fromkeys(("vllm", "sglang", "z-lab"), NAMES), "draft_model."),
    "encoder names": Case({"z-lab": NAMES}, renamed=_ENCODER),
    "prefixed encoder names": Case(
        dict.fromkeys(("vllm", "sglang", "z-lab"), NAMES), "model.", renamed=_ENCODER
    ),
    "training state": Case({"vllm": NAMES}, extra={"verifier_norm.weight": (128,)}),
    "unknown tensor": Case({"vllm": "tensor-unknown"}, extra={"gate.weight": (1, 128)}),
    "another file name": Case({"z-lab": FILES}, file="drafter.safetensors"),
    "packed MLP": Case({"sglang": PACKING}, packed=_MLP),
    "packed layers": Case(packed=("_proj",)),
    "packed fc": Case({"sglang": PACKING}, packed=("_proj", "fc")),
}


def _quantization(packed):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
    plain = {"re:.*self_attn.*": "_proj", "re:.*fc$": "fc"}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "ignore": [pattern for pattern, end in plain.items() if end not in packed],
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights | {"symmetric": True}}},
    }


def write_case(folder, name, extra=None):
    """The drafter's folder and the target's."""
    case, shapes = CASES[name], {}
    for tensor, shape in drafter_shapes(hidden=128, head_dim=64, mlp=128).items():
        if case.packed and tensor.removesuffix(".weight").endswith(case.packed):
            rows, columns = shape
            shapes[f"{tensor}_packed"] = ("I32", (rows, columns // 8))
            shapes[f"{tensor}_scale"] = (rows, columns // 128)
            shapes[f"{tensor}_shape"] = ("I64", (2,))
        else:
            shapes[case.renamed.get(tensor, tensor)] = shape
    shapes |= case.extra | (extra or {})
    write_sparse(folder / "drafter" / case.file, {case.prefix + k: v for k, v in shapes.items()})
    config = drafter_config(
        hidden_size=128, head_dim=64, intermediate_size=128, vocab_size=256, dtype="bfloat16",
        quantization_config=_quantization(case.packed) if case.packed else None,
    )  # fmt: skip
    write_config(folder / "drafter" / "config.json", config)
    write_config(folder / "target" / "config.json", _TARGET)
    return folder / "drafter", folder / "target"
