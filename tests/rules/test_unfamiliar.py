"""A drafter or a key that is not known gets an honest answer, and a sound pair is not refused."""

import gguf
import pytest
from safetensors.numpy import load_file

from dflash_forge import diff, export, infer_config, inspect, validate
from dflash_forge.checkpoint.gguf import gguf_name
from dflash_forge.config.dialects import read_stated, write_speculators
from dflash_forge.drafters.registry import TABLE, variant_named
from dflash_forge.engines.engine import all_engines
from tests.support.checkpoints import drafter_shapes, write_random, write_sparse, write_target
from tests.support.cli import refusal
from tests.support.export import drafter_config, write_gguf
from tests.support.validate import published_configs, severities, write_config

PLAIN = drafter_shapes()
EMBEDDING = {"embed_tokens.weight": (200, 32)}


@pytest.fixture
def drafter(tmp_path):
    def write(shapes=PLAIN, **changes):
        write_sparse(tmp_path / "drafter/model.safetensors", shapes)
        return write_config(tmp_path / "drafter/config.json", drafter_config(**changes)).parent

    return write


@pytest.fixture
def target(tmp_path):
    return write_target(tmp_path / "target", architectures=["Qwen3ForCausalLM"])


def renamed(shapes, **names):
    return {".".join(names.get(p, p) for p in key.split(".")): v for key, v in shapes.items()}


def finding(report, code):
    return next(found for found in report.findings if found.code == code)


@pytest.mark.parametrize(
    ("shapes", "named"),
    [
        (renamed(PLAIN, q_proj="q_a_proj", k_proj="kv_a_proj"), "layers.*.self_attn.q_a_proj"),
        (renamed(PLAIN, gate_proj="w1"), "layers.*.mlp.w1"),
        (renamed(PLAIN, layers="blocks"), "blocks.0"),
        (renamed(PLAIN, norm="out_norm"), "out_norm"),
        (renamed(PLAIN, fc="mix", hidden_norm="mix_norm") | EMBEDDING, "mix"),
        ({k: v for k, v in PLAIN.items() if "q_norm" not in k and "k_norm" not in k}, "q_norm"),
    ],
)
def test_another_layout_is_neither_damaged_nor_a_language_model(drafter, target, shapes, named):
    folder = drafter(shapes)
    assert inspect(folder).variant == "unfamiliar"
    report = validate(folder, target=target)
    assert severities(report) == {"layout-unfamiliar": "warning"}
    assert named in report.findings[0].message and report.unchecked == ("weights",)
    assert named in refusal("infer-config", folder, "-t", target, "-o", "-")["message"]


def test_a_lost_layer_is_still_missing_beside_a_stray_tensor(drafter):
    shapes = {k: v for k, v in drafter_shapes(layers=3).items() if not k.startswith("layers.1.")}
    assert refusal("inspect", drafter(shapes | {"stray": (4,)}))["code"] == "tensor-missing"


def test_every_class_in_the_engines_registries_is_a_known_relative():
    names = {name for engine in all_engines() if engine.classes for name in engine.classes.drafters}
    variants = {name: read_stated({"architectures": [name]}, "", TABLE).variant for name in names}
    names = {name for name in names if not name.endswith("MTP")}  # one shares a DSpark module
    assert len(names) > 20
    assert [name for name in names if not variant_named(variants[name]).is_dflash] == []


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("LiLiCorrDraftModel", {"lilicorr.slot_embedding": (7, 8)}),
        ("DSpineDraftModel", {"transfer_codebook": (200, 8)}),
        ("Qwen3XPressModel", {"xpress_head.down_h.weight": (8, 32)}),
    ],
)
def test_a_relative_keeps_its_class(drafter, target, name, own):
    folder = drafter(PLAIN | own, architectures=[name], num_target_layers=0)
    report = validate(folder, target=target, engine="vllm", fix=True)
    assert report.ok and "architectures" not in [repair.key for repair in report.repairs]
    assert name in finding(report, "variant-partly-checked").message


def test_a_class_that_only_another_engine_has_is_not_renamed(drafter):
    report = validate(drafter(architectures=["DSpineDraftModel"]), engine="sglang")
    assert "with vLLM" in finding(report, "architectures-foreign").fix


def test_an_own_head_that_is_announced_must_be_there(drafter):
    assert (
        "has_own_lm_head"
        in finding(validate(drafter(has_own_lm_head=True)), "shape-mismatch").message
    )
    assert validate(drafter(PLAIN | {"lm_head.weight": (200, 32)}, has_own_lm_head=True)).ok


def test_an_unknown_class_with_tensors_of_its_own_is_not_renamed(drafter):
    report = validate(drafter(PLAIN | {"beam.weight": (8, 32)}, architectures=["BeamModel"]))
    assert "unchecked" in finding(report, "architectures-foreign").message
    assert "architectures" not in [repair.key for repair in report.repairs]


@pytest.mark.parametrize(("engine", "severity"), [(None, "warning"), ("sglang", "error")])
def test_dspark_without_a_markov_head(drafter, engine, severity):
    report = validate(drafter(architectures=["Qwen3DSparkModel"], markov_rank=0), engine=engine)
    assert severities(report) == {"drafts-from-anchor": severity}


def test_torchspec_names_are_read_and_exported_as_the_usual_ones(drafter, target, tmp_path):
    folder = drafter(
        renamed(PLAIN, fc="context_proj", hidden_norm="context_norm", norm="final_norm")
    )
    assert severities(validate(folder)) == {"weights-renamed": "warning"}
    assert not validate(folder, engine="vllm").ok
    export(folder, tmp_path / "out", engine="vllm", target=target)
    stored = inspect(tmp_path / "out", tensors=True).tensors.values()
    assert {tensor.stored_name for tensor in stored} == set(PLAIN)


@pytest.mark.parametrize(
    ("architecture", "joint"), [("dflash-draft", "_"), ("qwen35-dflash-draft", ".")]
)
def test_a_fork_s_gguf_file_is_converted(drafter, target, tmp_path, architecture, joint):
    source = drafter()
    arrays = load_file(write_random(source / "model.safetensors", PLAIN))
    own = {
        "fc.weight": f"dflash{joint}fc.weight",
        "hidden_norm.weight": f"dflash{joint}hidden_norm.weight",
    }
    keys = {
        "block_count": 2, "embedding_length": 32, "feed_forward_length": 48, "context_length": 4096,
        "attention.head_count": 4, "attention.head_count_kv": 2, "attention.key_length": 16,
        "attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 5e4, "dflash.block_size": 8,
        "dflash.mask_token_id": 199, "dflash.target_layer_ids": [1, 5, 9],
        "dflash.n_target_features": 96,
    }  # fmt: skip
    fork = write_gguf(
        tmp_path / "fork.gguf",
        {
            own.get(name) or gguf_name(name).replace("ffn_norm", "post_attention_norm"): array
            for name, array in arrays.items()
        },
        {f"{architecture}.{key}": value for key, value in keys.items()},
        architecture=architecture,
    )
    assert severities(validate(fork, target=target)) == {"gguf-fork-layout": "warning"}
    assert not validate(fork, target=target, engine="llama.cpp").ok

    export(fork, tmp_path / "out", engine="llama.cpp", target=target)
    fields = gguf.GGUFReader(converted := tmp_path / "out/drafter.gguf").fields
    assert fields["general.architecture"].contents() == "dflash"
    assert fields["dflash.target_layers"].contents() == [2, 6, 10]
    assert diff(converted, source, values=True).ok
    assert validate(converted, target=target, engine="llama.cpp").ok


@pytest.mark.parametrize(
    ("rows", "severity"), [(20_096, "warning"), (40_000, "error"), (19_968, "error")]
)
def test_a_target_may_pad_its_vocabulary(drafter, tmp_path, rows, severity):
    folder, target = drafter(vocab_size=20_000), write_target(tmp_path / "target", vocab=rows)
    assert severities(validate(folder, target=target)) == {"vocab-mismatch": severity}
    assert diff(folder, target).ok == (severity == "warning")


def test_an_error_needs_an_engine_that_fails(drafter, tmp_path):
    target = write_target(tmp_path / "target", vocab=19_968, architectures=["Qwen3ForCausalLM"])
    folder = drafter(vocab_size=20_000, num_target_layers=13)
    assert not validate(folder, target=target, engine="vllm").ok
    assert severities(validate(folder, target=target, engine="sglang")) == {
        "vocab-mismatch": "warning",
        "num-target-layers-mismatch": "warning",
    }


@pytest.mark.parametrize("width", [64, 40])
def test_a_target_may_be_wider_than_its_drafter(drafter, tmp_path, width):
    folder = drafter(PLAIN | EMBEDDING | {"fc.weight": (32, 3 * width)}, target_hidden_size=width)
    assert validate(folder, target=write_target(tmp_path / "wide", hidden=width)).ok


def test_a_new_kind_in_the_speculators_layout_is_checked_in_part(drafter):
    folder = drafter(PLAIN | {"beam.weight": (8, 32)})
    config = write_speculators(read_stated(drafter_config(), "", TABLE), "")
    write_config(folder / "config.json", config | {"speculators_model_type": "beam"})
    report = validate(folder)
    assert report.ok and "the kind beam" in finding(report, "variant-partly-checked").message


def test_a_config_is_written_for_token_tables_without_the_padding(drafter, tmp_path):
    folder = drafter(drafter_shapes(dflash2=True, vocab=20_000))
    target = write_target(tmp_path / "target", vocab=20_096)
    config = infer_config(
        folder, target, overrides={"mask_token_id": 7}, write=True, force=True
    ).config
    assert config["vocab_size"] == 20_000 and validate(folder).ok


def test_a_key_that_one_engine_reads(drafter):
    folder = drafter(logit_scale=0.5)
    assert "config-key-engine-specific" not in severities(validate(folder, engine="vllm"))
    said = finding(validate(folder, engine="sglang"), "config-key-engine-specific")
    assert (
        said.severity == "warning"
        and "vLLM multiplies" in said.message
        and "SGLang" in said.message
    )
    assert severities(validate(drafter(logit_scale=1.0))) == {}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"causal": False}, "is_causal"),
        ({"nested": {"sliding_window": 8}}, "dflash_config.sliding_window"),
        ({"rope_parameters": {"rope_type": "default", "factor": 4}}, "rope_parameters.factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "beta_fats": 8}}, "beta_fats"),
    ],
)
def test_a_key_that_no_engine_reads(drafter, changes, named):
    said = finding(validate(drafter(**changes)), "config-key-unread")
    assert named in said.message + said.fix


def test_gemma_s_embedding_scale(drafter, tmp_path):
    gemma = write_target(tmp_path / "gemma", model_type="gemma3_text")
    assert severities(validate(drafter(), target=gemma)) == {
        "embedding-scale-unrecorded": "warning"
    }
    assert severities(validate(drafter(nested={"input_embedding_scale": 1.0}), target=gemma)) == {}


def test_no_published_config_has_a_key_or_a_class_that_draws_a_warning(shared):
    codes = {"config-key-unread", "config-key-engine-specific", "config-unloadable"}
    codes |= {"architectures-foreign", "model-type-foreign", "target-not-recorded"}
    for path, target in published_configs(shared):
        assert not codes & severities(validate(path, target=target)).keys(), path
