"""Each format, as its own library wrote it, against the weights that it was made from."""

import json
import shutil

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from dflash_forge import ForgeError
from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.targets.formats import weight
from dflash_forge.targets.formats.gguf import gguf_numbers
from dflash_forge.targets.formats.weight import LazyWeight
from dflash_forge.targets.model import load_model
from dflash_forge.targets.tensors import Reader
from dflash_forge.targets.weights import slots
from tests.support.formats import FORMATS, TOKENS, logits_of, target_at, wide_target, worst_error
from tests.support.simulated_gpus import simulated_gpus

# What rounding costs in each format. A misplaced code costs 1, and a zero point off by one 0.3.
ROUNDING = {
    **dict.fromkeys(("dense-ct-w8a8", "dense-bnb-int8", "hybrid-gguf"), 0.01),
    **dict.fromkeys(("dense-fp8-blocks", "dense-ct-fp8", "dense-modelopt-fp8"), 0.03),
    **dict.fromkeys(("dense-ct-nvfp4", "dense-modelopt-nvfp4", "hybrid-modelopt-nvfp4"), 0.11),
    **dict.fromkeys(("dense-ct-w4a16", "dense-ct-w4a16-asym", "hybrid-ct-w4a16"), 0.13),
    **dict.fromkeys(("dense-ct-mxfp4", "dense-bnb-nf4"), 0.13),
    **dict.fromkeys(("dense-auto-round", "dense-auto-round-awq"), 0.13),
    "dense-gptq": 0.2,  # these two move weights on purpose, to keep the outputs close
    "dense-awq": 0.26,
    "dense-auto-round-gptq-3bit": 0.23,
    "dense-modelopt-q8": 0.01,
    "dense-auto-round-nvfp4": 0.11,
    "dense-modelopt-fp8-blocks": 0.03,
    **dict.fromkeys(("dense-auto-round-asym", "dense-auto-round-mxfp4"), 0.13),
    **dict.fromkeys(("gemma4-ct-w4a16", "gptoss-ct-w4a16", "qwen3vl-auto-round-padded"), 0.13),
    **dict.fromkeys(("gemma4-modelopt-nvfp4", "gptoss-modelopt-nvfp4"), 0.11),
}
TEXT_ONLY = [name for name in ROUNDING if "qwen3vl" not in name]  # built without a vision tower
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that pieces end inside blocks and words, as those of a large matrix do."""
    monkeypatch.setattr(weight, "CPU_PIECE", 64 * 27)


def changed_copy(name, folder, tensors=lambda _: None, **settings):
    shutil.copytree(FORMATS / name, folder, dirs_exist_ok=True)
    stored = load_file(folder / "model.safetensors")
    tensors(stored)
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    if settings:
        config["quantization_config"] = config.get("quantization_config", {}) | settings
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def refusal_of(source):
    with pytest.raises(ForgeError) as caught:
        _ = target_at(source).weights
    return caught.value.finding


@pytest.mark.parametrize("name", ROUNDING)
def test_weights_differ_from_their_source_by_rounding_alone(name):
    error = worst_error(FORMATS / name, FORMATS / name.partition("-")[0])
    assert ROUNDING[name] / 3 < error < ROUNDING[name]


@pytest.mark.parametrize("name", TEXT_ONLY)
def test_packed_weights_compute_the_same_in_the_planned_memory(name):
    weights, expected = target_at(FORMATS / name).weights, logits_of(FORMATS / name)
    assert not [finding for finding in weights.findings if finding.severity != "info"]
    model = load_model(weights, torch.float32, CPU, {"": "cpu"}, packed=True)
    torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)
    lazy = [x for each in model.modules() for x in vars(each).values() if type(x) is LazyWeight]
    held = [*model.parameters(), *(part for each in lazy for part in each._held.values())]
    planned = weights.sized_model(torch.float32, packed=True).parameters()
    assert sum({x.data_ptr(): x.nbytes for x in held}.values()) == sum(x.nbytes for x in planned)
    assert lazy


@pytest.mark.parametrize("name", [*TEXT_ONLY, "dense-dora"])
def test_every_decoder_keeps_to_its_device(name):
    """The first layer waits in host memory, and the second GPU holds the rest, packed."""
    weights, expected = target_at(FORMATS / name).weights, logits_of(FORMATS / name)
    places = {"model.embed_tokens": 1, "model.rotary_emb": 1, "model.norm": 1, "lm_head": 1}
    places |= {"model.layers.0": "cpu", "model.layers.1": 1}
    with simulated_gpus(free=(2**30, 2**30)):
        model = load_model(weights, torch.float32, torch.device("cuda:0"), places, packed=True)
        logits = model(TOKENS.to("cuda:1")).logits.cpu()
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


def test_a_target_on_disk_holds_no_matrix_and_a_nested_load_gives_back_what_was_there():
    source = FORMATS / "hybrid-ct-w4a16"
    weights, expected = target_at(source).weights, logits_of(source)
    model = load_model(weights, torch.float32, CPU, {"": "disk"})
    torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)
    assert not [each for each in model.parameters() if each.ndim == 2]
    model = weights.empty_model(torch.float32)
    with weights.loaded(model, model, CPU, lazy=True):
        with weights.loaded(model, model.lm_head, CPU):
            assert isinstance(model.lm_head.weight, torch.Tensor)
        assert isinstance(model.lm_head.weight, LazyWeight)
    weights_left = (
        getattr(owner, leaf) for name, owner, leaf in slots(model) if "freq" not in name
    )
    assert all(each.is_meta for each in weights_left)


@pytest.mark.parametrize("name", ["dense-lora", "dense-dora"])
def test_an_adapter_gives_the_logits_that_peft_gives(name):
    expected = torch.tensor(json.loads((FORMATS / name / "peft_logits.json").read_text()))
    for lazy in (False, True):
        logits = logits_of(FORMATS / name, lazy=lazy)[0, -1]
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    assert (logits - logits_of(FORMATS / "dense")[0, -1]).abs().max() > 0.01
    assert target_at(FORMATS / name).fingerprint != target_at(FORMATS / "dense").fingerprint


def test_an_adapter_is_added_to_a_quantized_base_and_refused_on_another_model(tmp_path):
    shutil.copytree(FORMATS / "dense-lora", tmp_path, dirs_exist_ok=True)
    file = tmp_path / "adapter_config.json"
    config = json.loads(file.read_text())

    def use(base, **more):
        file.write_text(
            json.dumps(config | {"base_model_name_or_path": str(FORMATS / base)} | more)
        )
        return tmp_path

    def update(adapted, base, name="model.layers.0.mlp.down_proj.weight"):
        after, before = (target_at(x).weights.read(name, torch.float32) for x in (adapted, base))
        return after - before

    on_quantized = update(use("dense-bnb-nf4"), FORMATS / "dense-bnb-nf4")
    torch.testing.assert_close(on_quantized, update(FORMATS / "dense-lora", FORMATS / "dense"))
    assert "cannot be added" in refusal_of(use("hybrid")).message
    assert "pissa" in refusal_of(use("dense", init_lora_weights="pissa")).message


def test_gpt_oss_experts_decode_as_transformers_decodes_them(tmp_path):
    wide_target("gpt-oss").save_pretrained(tmp_path)
    stored, name = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.experts.down_proj"
    experts, inputs, outputs = stored.pop(name).shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, blocks.shape[:-1], dtype=torch.uint8)
    packed = {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(stored | packed, tmp_path / "model.safetensors")
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert torch.equal(target_at(tmp_path).weights.read(name, torch.float32), expected.cpu())


def test_a_partial_last_block_keeps_the_stated_size(tmp_path):
    """128 rows under two scales are 96 and 32 if the config says 96, not 64 and 64."""
    name = "model.layers.0.mlp.up_proj.weight"

    def replace(stored):
        stored[name] = torch.ones(128, 64).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = torch.tensor([[1.0, 2.0], [3.0, 4.0]])

    changed_copy("dense", tmp_path, replace, quant_method="fp8", weight_block_size=[96, 48])
    values = target_at(tmp_path).weights.read(name, torch.float32)
    assert values[95:97, 47:49].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("kind", "width", "start"), [("Q1_0", 128, [-1, -1, 1, -1]), ("Q2_0", 64, [-1, 0, 1, 2])]
)
def test_ggmls_one_and_two_bit_types(tmp_path, kind, width, start):
    (tmp_path / "block").write_bytes(np.float16(0.5).tobytes() + bytes([0b11100100] * 16))
    numbers = gguf_numbers(Stored("w", kind, (1, width), tmp_path / "block", 0, 18))
    assert (2 * numbers.read(Reader(CPU), torch.float32)[0, :4]).tolist() == start


def test_reading_many_tensors_keeps_few_files_open(tmp_path):
    (tmp_path / "experts").write_bytes(bytes(200))
    reader, before = Reader(CPU), len(psutil.Process().open_files())
    for offset in range(200):
        reader.whole(Stored("w", "U8", (1,), tmp_path / "experts", offset, 1))
    assert len(psutil.Process().open_files()) < before + 50


def drop(ending):
    return lambda stored: [stored.pop(name) for name in list(stored) if name.endswith(ending)]


def add(name):
    return lambda stored: stored.update({name: torch.ones(3)})


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("dense-modelopt-fp8", drop("weight_scale"), "F8_E4M3 with no known scale"),
        ("dense-ct-w4a16", drop("weight_scale"), "I32 with no known scale"),
        ("dense-modelopt-nvfp4", drop("weight_scale_2"), "weight_scale_2"),
        ("dense-gptq", drop("qzeros"), "lacks the qzeros"),
        ("dense-bnb-nf4", drop("absmax"), "absmax"),
        ("dense-ct-fp8", add("model.layers.0.mlp.up_proj.weight_twist"), "weight_twist"),
        ("gemma4", add("model.layers.0.experts.down_proj_scale"), "down_proj_scale"),
        ("gemma4-ct-w4a16", add("model.layers.0.experts.1.up_proj.weight_zp"), "weight_zp"),
        ("hybrid-ct-w4a16", drop(("1.up_proj.weight_packed", "1.up_proj.weight_scale")), "fit"),
    ],
)
def test_weights_that_would_decode_to_garbage_are_refused(tmp_path, name, change, words):
    finding = refusal_of(changed_copy(name, tmp_path, change))
    assert (finding.code, words in finding.message) == ("target-format-unsupported", True)


SYMMETRIC, ASYMMETRIC = "dense-auto-round", "dense-auto-round-asym"  # zero points differ by one
OLD = {"quant_method": "intel/auto-round", "packing_format": None}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((SYMMETRIC, {"packing_format": x}) for x in ("auto_round:gptq", "auto", None)),
        (SYMMETRIC, {"packing_format": None, "backend": "gptq:marlin"}),
        (SYMMETRIC, OLD | {"backend": "auto_round:gptq:exllamav2"}),
        (SYMMETRIC, OLD | {"backend": "gptq:exllamav2"}),
        (ASYMMETRIC, OLD | {"backend": "auto_round:exllamav2"}),
        (ASYMMETRIC, {"packing_format": "auto_round:gptqmodel", "backend": "auto"}),
        (
            "dense-auto-round-awq",
            {"quant_method": "auto-round", "packing_format": "auto_round:awq"},
        ),
        ("dense-modelopt-fp8", {"quant_algo": "W8A16_FP8"}),
        ("dense-modelopt-fp8-blocks", {"quant_algo": "fp8_pb_wo"}),
        (
            "dense-modelopt-fp8-blocks",
            {"quantized_layers": {"x": {"quant_algo": "fp8_block_scales"}}},
        ),
    ],
)
def test_another_spelling_gives_the_same_weights(tmp_path, name, settings):
    assert worst_error(changed_copy(name, tmp_path, **settings), FORMATS / name) == 0


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"packing_format": "auto_round:new"}, "auto_round:new"),
        ({"packing_format": "auto_round:llm_compressor"}, "zero points"),
        ({"extra_config": {"q_proj": {"data_type": "nvfp4_v2"}}}, "nvfp4_v2"),
        ({"data_type": "mx_int"}, "mx_int"),
        ({"rotation_config": {"block_size": 32}}, "rotated"),
    ],
)
def test_what_auto_round_means_otherwise_is_refused(tmp_path, settings, words):
    assert words in refusal_of(changed_copy(SYMMETRIC, tmp_path, **settings)).message


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "modelopt", "quant_algo": "INT8_PB_WO", "group_size": 48},
        {"quant_method": "auto-round", "extra_config": {"up_proj": {"group_size": 48}}},
    ],
)
def test_a_group_has_the_size_that_its_scheme_states(tmp_path, settings):
    name, codes = "model.layers.0.mlp.up_proj.weight", torch.randint(-128, 128, (128, 64))
    scales = torch.rand(128, 2)
    tensors = {name: codes.to(torch.int8), f"{name}_scale": scales}
    changed_copy("dense", tmp_path, lambda stored: stored.update(tensors), **settings)
    expected = codes * scales.repeat_interleave(48, dim=1)[:, :64]
    assert torch.equal(target_at(tmp_path).weights.read(name, torch.float32), expected)


def test_a_stray_tensor_is_reported_but_other_heads_and_towers_are_not(tmp_path):
    changed_copy("hybrid", tmp_path / "a", add("mtp.fc.weight"))
    assert target_at(tmp_path / "a").weights.findings == ()
    changed_copy("hybrid", tmp_path / "b", add("model.language_model.layers.2.mlp.gate.weight"))
    (finding,) = target_at(tmp_path / "b").weights.findings
    assert (finding.code, "layers.2" in finding.message) == ("target-tensor-unused", True)


@pytest.mark.parametrize(
    ("name", "change", "settings", "words"),
    [
        ("dense", None, {"quant_method": "exl3"}, "exl3"),
        ("dense-auto-round-awq", None, {"version": "gemv"}, "gemv"),
        ("dense-ct-w4a16", None, {"format": "marlin-24"}, "marlin-24"),
        ("dense-modelopt-fp8", None, {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ("dense-modelopt-fp8", drop("weight_scale"), {}, "no known scale"),
    ],
)
def test_a_refusal_comes_before_the_download_and_names_the_base(
    hub, tmp_path, monkeypatch, name, change, settings, words
):
    monkeypatch.delattr("dflash_forge.targets.target.local_copy")
    folder = changed_copy(name, tmp_path / "repo", change or drop("nothing"), **settings)
    (folder / "README.md").write_text("---\nbase_model:\n- org/base\n---\n")
    hub.repos["org/packed", "main"] = folder
    with pytest.raises(ForgeError, match=words) as caught:
        _ = target_at("org/packed").stored
    assert "--server" in caught.value.finding.fix
    assert "--target org/base" in caught.value.finding.fix


def test_a_pattern_that_is_no_regular_expression_is_refused(tmp_path):
    group = {"targets": ["re:("], "weights": {"num_bits": 4, "group_size": 32}}
    changed_copy("dense-ct-w4a16", tmp_path, config_groups={"group_0": group})
    assert refusal_of(tmp_path).code == "target-format-unsupported"


@pytest.mark.parametrize("shape", [(4,), (0, 64)])
def test_an_adapter_whose_factor_is_no_matrix_is_refused(tmp_path, shape):
    shutil.copytree(FORMATS / "dense", tmp_path / "dense")
    file = shutil.copytree(FORMATS / "dense-lora", tmp_path / "lora") / "adapter_model.safetensors"
    stored = load_file(file)
    stored[next(name for name in stored if "lora_A" in name)] = torch.ones(shape)
    save_file(stored, file)
    assert refusal_of(file.parent).code == "target-format-unsupported"


def test_a_gguf_layer_that_lacks_a_tensor_is_refused(tmp_path):
    for part in (FORMATS / "hybrid-gguf").iterdir():
        (tmp_path / part.name).write_bytes(part.read_bytes().replace(b"ssm_out.", b"ssm_oux."))
    assert refusal_of(tmp_path).code == "target-format-unsupported"
