"""What export adds to a config and a command for an engine's known faults, and what it claims."""

import json

import pytest

from dflash_forge import ForgeError, export, validate
from tests.support.checkpoints import write_target
from tests.support.cli import refused
from tests.support.export import DFLASH2, MIXED, write_drafter
from tests.support.loader_cases import write_case

EAGLE_KEY = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture
def run(tmp_path):
    def run(engine, target=None, drafts=None, **changes):
        facts = {"architectures": ["Qwen3ForCausalLM"], "max_position_embeddings": 4096}
        folder = write_target(tmp_path / "target", **facts | (target or {}))
        source = write_drafter(tmp_path / "drafter", **changes)
        return export(source, tmp_path / "out", engine=engine, target=folder, drafts=drafts)

    return run


def added(report):
    """The arguments between the target and the first one about speculation."""
    words = report.arguments
    end = next(at for at, word in enumerate(words) if word.startswith("--speculative"))
    return " ".join(words[words.index(report.target) + 1 : end])


BUDGET = "--max-num-batched-tokens 16384"
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 6}
LONG = {"max_position_embeddings": 8192}


@pytest.mark.parametrize(
    ("engine", "target", "changes", "flags", "oldest"),
    [
        ("vllm", {}, {}, "", "0.22.0"),
        ("vllm", {}, {**MIXED, "block_size": 16}, BUDGET, "0.26.0"),
        ("vllm@0.26.0", {}, {"block_size": 16}, BUDGET, "0.22.0"),
        ("vllm@0.35.0", {}, {"block_size": 16}, "", "0.28.0"),
        ("vllm", {}, {**DFLASH2, "block_size": 16}, "", "0.28.0"),
        ("vllm", {"dtype": "float16"}, DFLASH2, "--dtype bfloat16", "0.28.0"),
        ("vllm", LONG, {}, "", "0.33.0"),
        ("vllm@0.30.0", LONG, {}, "--max-model-len 4096", "0.22.0"),
        ("vllm", {"architectures": ["Qwen3NextForCausalLM"]}, {}, "", "0.24.0"),
        ("vllm", {}, {"nested": {"attention_value_scale": 0.5}}, "", "0.31.0"),
        ("sglang", LONG, {}, "--context-length 4096", "0.5.11"),
        ("sglang", HYBRID, {}, "", "0.5.14"),
        ("sglang@0.5.12", HYBRID, {}, "--disable-radix-cache", "0.5.11"),
        ("sglang", {"dtype": "float16"}, {}, "--dtype bfloat16", "0.5.11"),
        ("sglang", {"architectures": ["NemotronHForCausalLM"]}, {}, "", "0.5.19"),
    ],
)
def test_the_command_and_the_oldest_release_fit_together(
    run, engine, target, changes, flags, oldest
):
    report = run(engine, target, **changes)
    assert (added(report), report.minimum_version.version) == (flags, oldest)
    assert any(flags in found.message for found in report.findings) or not flags


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_custom_tokenizer_code_is_trusted_with_a_warning(run, tmp_path, engine):
    (tmp_path / "target").mkdir()
    settings = {"auto_map": {"AutoTokenizer": ["tokenization_own.OwnTokenizer", None]}}
    (tmp_path / "target" / "tokenizer_config.json").write_text(json.dumps(settings))
    report = run(engine)
    assert added(report) == "--trust-remote-code"
    assert {found.code: found.severity for found in report.findings}[
        "engine-remote-code"
    ] == "warning"


def test_an_export_for_a_nightly_works_around_what_it_may_have(run):
    report = run("vllm@0.19.1rc1.dev110")
    (early,) = [each for each in report.findings if each.code == "engine-taps-early"]
    assert report.config[EAGLE_KEY] == [2, 6, 10] and "may be newer" in early.message


@pytest.mark.parametrize("engine", ["sglang@0.5.18", "sglang@0.5.18.dev9"])
def test_no_release_is_advised_or_assumed_where_each_has_a_fault(run, engine):
    """Before 0.5.19 it has no DFlash 2, and since then that cannot use a packed head."""
    packed = {"quantization_config": {"quant_method": "gptq", "bits": 4, "lm_head": True}}
    with pytest.raises(ForgeError) as refusal:
        run(engine, packed, **DFLASH2)
    assert "Upgrade" not in refusal.value.finding.fix


def test_the_taps_workaround_is_written_and_survives_another_export(run, tmp_path):
    report = run("vllm@0.20.1")
    assert (report.config[EAGLE_KEY], report.minimum_version.version) == ([2, 6, 10], "0.20.0")
    (view,) = validate(report.output, engine="vllm@0.20.1").engines
    assert view.effective["target_layer_ids"].value == [1, 5, 9]
    again = export(report.output, tmp_path / "again", engine="vllm", target=report.target)
    assert again.config[EAGLE_KEY] == [2, 6, 10]


@pytest.mark.parametrize(
    ("engine", "target", "code"),
    [
        ("sglang@0.4.0", {}, "engine-too-old"),
        ("sglang", {"architectures": ["Qwen2ForCausalLM"]}, "engine-target-unsupported"),
        ("llama.cpp", {"architectures": ["DeepseekV3ForCausalLM"]}, "engine-target-unsupported"),
    ],
)
def test_no_command_is_printed_that_cannot_start(run, tmp_path, engine, target, code):
    with pytest.raises(ForgeError) as refusal:
        run(engine, target)
    assert refusal.value.finding.code == code
    assert not (tmp_path / "out").exists()


def test_a_packed_fc_is_exported_only_where_it_loads(tmp_path):
    drafter, target = write_case(tmp_path, "packed fc")
    with refused("engine-quantization"):
        export(drafter, tmp_path / "out", engine="sglang", target=target)
    report = export(drafter, tmp_path / "out", engine="vllm", target=target)
    assert report.minimum_version.version == "0.31.0"


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("name", ["compiled", "prefixed encoder names", "training state"])
def test_export_mends_the_names_that_validate_objects_to(tmp_path, engine, name):
    drafter, target = write_case(tmp_path, name)
    report = export(drafter, tmp_path / "out", engine=engine, target=target)
    assert validate(report.output, engine=engine).ok


@pytest.mark.parametrize(("engine", "count"), [("vllm", 3), ("sglang", 4), ("llama.cpp", 3)])
def test_each_engine_counts_fewer_drafts_in_its_own_way(run, engine, count):
    report = run(engine, drafts=3)
    assert report.draft_tokens == count
    assert f" {count}" in report.command.partition("--spec")[2]
    assert report.config is None or report.config["block_size"] == 8


@pytest.mark.parametrize("drafts", [0, 8])
def test_more_drafts_than_a_block_holds_are_refused(run, drafts):
    with refused("option-invalid"):
        run("vllm", drafts=drafts)
