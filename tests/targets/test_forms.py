"""GGUF, quantized and adapter targets, as the header commands read them."""

import json
import random
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import constants

from dflash_forge import ForgeError
from dflash_forge.checkpoint import gguf as gguf_header
from dflash_forge.targets.facts import CacheShape
from dflash_forge.targets.load import load_target
from dflash_forge.targets.stored import open_stored
from tests.support.checkpoints import drafter_shapes, write_sparse, write_target
from tests.support.cli import forge

FORMATS = Path(__file__).parents[1] / "fixtures" / "formats"
WORDS = [f"w{n}" for n in range(290)]
TOKENS = [*WORDS, "<|end|>", "<think>", "<|spare|>", *(f"[PAD{n}]" for n in range(293, 300))]


def write_gguf(
    path, architecture="qwen35", kind=gguf.GGMLQuantizationType.Q8_0, keys=(), tensors=(), **options
):
    """Twelve layers and a block for multi-token prediction, as the gguf package writes them."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_block_count(13)
    writer.add_uint32(f"{architecture}.nextn_predict_layers", 1)
    writer.add_embedding_length(32)
    writer.add_head_count(4)
    writer.add_rope_freq_base(1e7)
    writer.add_base_model_repo_url(0, "https://huggingface.co/org/base")
    writer.add_token_list(TOKENS)
    writer.add_token_types([1] * 290 + [3, 4, 3] + [5] * 7)
    writer.add_eos_token_id(290)
    writer.add_chat_template("<think>")
    for key, value in dict(keys).items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{architecture}.{key}", value)
    for name, values in dict(tensors).items():
        writer.add_tensor(name, values)
    rows = gguf.quantize(np.ones((300, 32), np.float32), kind)
    writer.add_tensor("token_embd.weight", rows, raw_dtype=kind)
    for layer in range(13):
        writer.add_tensor(f"blk.{layer}.attn_norm.weight", np.ones(32, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_adapter(folder, base, **more):
    folder.mkdir()
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base), **more}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def refused(source):
    with pytest.raises(ForgeError) as caught:
        load_target(source)
    return caught.value.finding


def test_a_gguf_file_gives_its_sizes_and_tokens(tmp_path):
    target = load_target(write_gguf(tmp_path / "blob"))
    assert (target.hidden_size, target.num_hidden_layers, target.vocab_size) == (32, 12, 300)
    assert (target.rope_theta, target.eos_token_ids, target.base_model) == (1e7, (290,), "org/base")
    assert (target.quant_method, target.quantization) == ("gguf", "GGUF Q8_0")
    assert target.tokens.length == 293
    assert target.tokens.added == {290: "<|end|>", 291: "<think>", 292: "<|spare|>"}
    assert target.tokens.plain == target.tokens.in_template == {291}


def test_an_architecture_that_cannot_be_run_still_gives_its_sizes(tmp_path):
    target = load_target(write_gguf(tmp_path / "a.gguf", "novel", gguf.GGMLQuantizationType.F16))
    assert (target.model_type, target.num_hidden_layers, target.quantization) == (None, 12, None)


def test_a_gguf_file_gives_the_facts_of_the_model_that_it_was_converted_from():
    source, converted = (load_target(FORMATS / name) for name in ("hybrid", "hybrid-gguf"))
    differing = {name for name, value in vars(source).items() if value != getattr(converted, name)}
    assert differing == {"name", "findings", "is_gguf", "dtype", "quant_method", "quantization"}


def test_an_unquantized_gguf_file_gives_its_type_and_any_its_head(tmp_path):
    target = load_target(write_gguf(tmp_path / "a.gguf", kind=gguf.GGMLQuantizationType.F16))
    assert (target.dtype, target.mtp_layers) == ("float16", 1)


LATENT = {"attention.kv_lora_rank": 16, "attention.key_length": 24, "rope.dimension_count": 8}
WINDOW = {"attention.sliding_window": 5}
PATTERN = {"attention.sliding_window_pattern": [True, True, False] * 4}


@pytest.mark.parametrize(
    ("architecture", "keys", "cache"),
    [
        ("deepseek2", LATENT, CacheShape(12, 1, 24, 0)),
        ("muse-glimmer", WINDOW | PATTERN, CacheShape(4, 4, 16, 0, 0, 0, 0, 8, 5, 4, 16)),
        ("laguna", WINDOW, None),
        ("nemotron_h", {"attention.head_count_kv": [0, 2] * 6}, CacheShape(6, 2, 16, 0)),
    ],
)
def test_the_cache_of_a_family_that_is_not_run_here(tmp_path, architecture, keys, cache):
    assert load_target(write_gguf(tmp_path / "a.gguf", architecture, keys=keys)).cache == cache


def test_llama_3s_rope_scaling_is_solved_from_its_divisors(tmp_path):
    """As llama.cpp's converter computes them, with the published settings."""
    lengths = 2 * np.pi * 1e7 ** (np.arange(64) / 64)
    smooth = np.clip((8192 / lengths - 1) / (4 - 1), 0, 1)
    divisors = {"rope_freqs.weight": (1 / ((1 - smooth) / 8 + smooth)).astype(np.float32)}
    target = load_target(write_gguf(tmp_path / "a.gguf", "llama", tensors=divisors))
    assert target.rope_scaling == load_target("meta-llama/Llama-3.1-8B-Instruct").rope_scaling


def test_a_gguf_target_that_the_engine_cannot_tap_fails_as_its_config_does(tmp_path):
    drafter = write_sparse(tmp_path / "drafter" / "model.safetensors", drafter_shapes())
    folder = write_target(tmp_path / "target", vocab=300, architectures=["Qwen2ForCausalLM"])
    assert forge("infer-config", drafter, "--target", folder).status == 0
    for target in (folder, write_gguf(tmp_path / "a.gguf", "qwen2")):
        run = ("validate", drafter.parent, "--target", target, "--engine", "llama.cpp", "--json")
        assert "engine-target-unsupported" in forge(*run).codes


def test_gguf_weights_beside_a_config_are_the_target_wherever_they_lie(hub, tmp_path, monkeypatch):
    snapshot = tmp_path / "hub-cache" / "models--org--m" / "snapshots" / ("a" * 40)
    hub.repos["org/m", "main"] = folder = write_target(tmp_path / "m", layers=7)
    write_gguf(folder / "m.gguf")
    targets = [load_target(folder), load_target("org/m")]
    shutil.copytree(folder, snapshot)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs" / "main").write_text(snapshot.name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    targets.append(load_target("org/m"))
    assert [target.origin for target in targets] == ["local", "hub", "hub cache"]
    for target in targets:
        assert target.num_hidden_layers == load_target(target.name).num_hidden_layers == 12
        assert "file-not-read" in [finding.code for finding in target.findings]


def test_a_config_that_is_named_or_has_weights_of_its_own_is_the_target(tmp_path):
    folder = write_target(tmp_path, layers=7)
    write_gguf(folder / "m.gguf")
    named = load_target(folder / "config.json")
    with pytest.raises(ForgeError) as refusal:
        open_stored(named)
    assert str(folder / "m.gguf") in refusal.value.finding.fix
    write_sparse(folder / "model.safetensors", {"w": (1,)})
    for target in (named, load_target(folder)):
        assert target.num_hidden_layers == 7
        assert [finding.code for finding in target.findings] == ["file-not-read"]


def test_any_part_of_a_split_file_or_its_folder_stands_for_all(tmp_path):
    write_gguf(tmp_path / "m.gguf", split_max_tensors=5)
    write_gguf(tmp_path / "mmproj-F16.gguf", "clip")
    first, second, third = sorted(tmp_path.glob("m-*"))
    assert load_target(third) == load_target(tmp_path) == load_target(first)
    assert load_target(third).name == str(first)
    second.rename(tmp_path / "renamed")
    assert second.name in refused(first).message
    assert refused(tmp_path / "renamed").code == "shard-missing"


def test_files_that_are_not_the_target_are_named(tmp_path):
    assert refused(write_gguf(tmp_path / "a.gguf", "dflash")).code == "target-is-drafter"
    assert refused(write_gguf(tmp_path / "b.gguf", "clip")).code == "target-config-invalid"
    assert f"{tmp_path}/a.gguf, {tmp_path}/b.gguf" in refused(tmp_path).fix


@pytest.mark.parametrize(("number", "name"), [(42, "Q2_0"), (43, "F8_E4M3")])
def test_types_newer_than_the_gguf_package(tmp_path, number, name):
    path = tmp_path / "a.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("w", np.zeros((2, 64), np.float32), raw_dtype=number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    tensor = gguf_header.read_gguf(path).tensors["w"]
    assert (tensor.dtype, tensor.nbytes) == (name, {42: 36, 43: 128}[number])


def test_a_gguf_on_the_hub_is_read_from_its_start(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_header, "HUB_FIRST_READ", 1000)  # so that a second request is needed
    hub.repos["org/m-GGUF", "main"] = folder = tmp_path / "repo"
    folder.mkdir()
    write_gguf(folder / "m-Q8_0.gguf", split_max_tensors=8)
    write_gguf(folder / "m-Q4_0.gguf", kind=gguf.GGMLQuantizationType.Q4_0)
    target = load_target("org/m-GGUF:q8_0")
    assert target.name == "https://huggingface.co/org/m-GGUF/blob/main/m-Q8_0-00001-of-00002.gguf"
    assert (target.quantization, target.tokens.length) == ("GGUF Q8_0", 293)
    assert load_target(target.name) == target
    assert refused("org/m-GGUF").code == "checkpoint-ambiguous"
    assert refused("org/m-GGUF:Q8").code == "hub-not-found"


def test_a_gguf_in_the_hub_cache_is_found_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repo, commit = tmp_path / "models--org--m-GGUF", "a" * 40
    (repo / "snapshots" / commit).mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    write_gguf(repo / "snapshots" / commit / "m-Q8_0.gguf")
    assert load_target("org/m-GGUF:Q8_0").origin == "hub cache"
    assert refused("org/other:Q8_0").code == "hub-offline"


@pytest.mark.parametrize(
    ("settings", "label"),
    [
        ({"quant_method": "awq", "bits": 4, "version": "GEMM"}, "AWQ 4-bit"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "FP8"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "ModelOpt NVFP4"),
        ({"quant_method": "exl3"}, "exl3"),
        ({"bits": 4, "group_size": 64}, "mlx"),
        (["awq"], "unknown"),
    ],
)
def test_header_commands_say_that_a_target_is_quantized(tmp_path, settings, label):
    target = write_target(tmp_path / "target", quantization_config=settings)
    drafter = write_sparse(tmp_path / "drafter" / "model.safetensors", drafter_shapes())
    outcome = forge("infer-config", drafter, "--target", target, "--json")
    said = {finding["code"]: finding["message"] for finding in outcome.json["findings"]}
    assert outcome.status == 0
    assert said["target-quantized"].endswith(f": {label}.")


def test_modelopts_own_file_is_read_here_and_on_the_hub(hub, tmp_path):
    hub.repos["org/m", "main"] = folder = write_target(tmp_path / "target")
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert load_target(folder).quantization == load_target("org/m").quantization == "ModelOpt FP8"


def test_an_adapter_has_its_bases_facts_and_its_own_name(hub, tmp_path):
    hub.repos["org/base", "main"] = base = write_target(tmp_path / "base")
    hub.repos["org/tuned", "main"] = write_adapter(tmp_path / "repo", "org/base")
    local = write_adapter(tmp_path / "local", "../base")
    for name, base_name in (("org/tuned", "org/base"), (str(local), str(local / ".." / base.name))):
        target = load_target(name)
        assert (target.name, target.adapter.base) == (name, base_name)
        assert target.num_hidden_layers == 12
        assert [finding.code for finding in target.findings] == ["target-adapter"]


@pytest.mark.parametrize("base", ["", "/gone/base", "."])
def test_an_adapter_whose_base_is_not_found_says_where_to_name_it(tmp_path, base):
    finding = refused(write_adapter(tmp_path / "adapter", base))
    assert finding.code == "adapter-base-missing"
    assert "base_model_name_or_path" in finding.fix


@pytest.mark.parametrize(
    "layers",
    [
        {"layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention"]},
        {"hybrid_override_pattern": "ME*M"},
    ],
)
def test_nemotron_h_is_as_deep_as_its_list_of_layers(tmp_path, layers):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    state = {"mamba_num_heads": 3, "mamba_head_dim": 5, "ssm_state_size": 7, "n_groups": 1}
    target = load_target(write_target(tmp_path, layers=None, **layers, **sizes, **state))
    assert target.num_hidden_layers == 4
    assert target.cache == CacheShape(1, 2, 32, 2 * 3 * 5 * 7 * 2, 2, 3 * 5 + 2 * 7, 4)


def test_a_cache_of_an_unknown_kind_is_not_guessed(tmp_path):
    assert load_target(write_target(tmp_path, layer_types=["conv"] * 12)).cache is None


def test_a_damaged_gguf_header_is_read_or_refused(tmp_path):
    sound, chance = write_gguf(tmp_path / "m.gguf").read_bytes(), random.Random(0)
    outcomes = set()
    for _ in range(300):
        damaged = bytearray(sound)
        damaged[chance.randrange(400)] = chance.choice([0, 1, 6, 7, 8, 9, 12, 255])
        (tmp_path / "m.gguf").write_bytes(damaged)
        try:
            outcomes.add(load_target(tmp_path / "m.gguf").origin)
        except ForgeError as failure:
            outcomes.add(failure.finding.code)
    assert {"local", "checkpoint-malformed", "target-config-invalid"} <= outcomes


def test_a_config_beside_several_gguf_files_gives_the_facts_but_cannot_run(hub, tmp_path):
    hub.repos["org/m", "main"] = folder = write_target(tmp_path / "m", layers=7)
    for name in ("m-Q4_0.gguf", "m-Q8_0.gguf"):
        write_gguf(folder / name)
    for source in (folder, "org/m"):
        target = load_target(source)
        assert target.num_hidden_layers == 7
        assert [finding.code for finding in target.findings] == ["file-not-read"]
        with pytest.raises(ForgeError) as refusal:
            open_stored(target)
        assert load_target(refusal.value.finding.fix.split()[-1].rstrip(".")).is_gguf
    (folder / "config.json").write_text('{"model_type": "llama"}')
    assert refused(folder).code == refused("org/m").code == "checkpoint-ambiguous"
