"""`validate --command`: the line, the drafter and the target, checked together."""

import json
import re
from pathlib import Path

import pytest

from dflash_forge import ForgeError, doctor, validate
from dflash_forge.drafters.drafter import open_drafter
from tests.support.checkpoints import write_target
from tests.support.cli import assert_fits_schema, forge, refusal
from tests.support.launch_lines import DRAFTER, LINES, TARGET
from tests.support.validate import TRUE, changed, severities, write_drafter

SGLANG = f"sglang serve {TARGET} --speculative-draft-model-path drafter"
DFLASH = f"{SGLANG} --speculative-algorithm DFLASH"
PACKAGE = "/usr/local/lib/python3.12/dist-packages/vllm"


@pytest.fixture(autouse=True)
def drafter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_drafter(tmp_path / "drafter")
    return tmp_path / "drafter"


def vllm(flags="", **settings):
    settings = {"method": "dflash", "model": "drafter", "num_speculative_tokens": 15, **settings}
    stated = {key: value for key, value in settings.items() if value is not None}
    return f"vllm serve {TARGET} -sc '{json.dumps(stated)}' {flags}"


def faults(line, *options):
    report = forge("validate", "--command", line, *options, "--json").json
    assert_fits_schema(report, "validate")
    return {f["code"]: f["severity"] for f in report["findings"] if f["severity"] != "info"}


@pytest.mark.parametrize(
    "name", [name for name, line in LINES.items() if line.drafter == DRAFTER and not line.version]
)
def test_a_sound_line_draws_no_alarm(name, drafter):
    text = LINES[name].text.replace("podman run", f"podman run -v {DRAFTER}:{DRAFTER}")
    assert faults(text.replace(DRAFTER, str(drafter))) == {}


def test_the_last_of_a_switch_and_its_negation_wins():
    off = "--no-enable-expert-parallel"
    assert faults(vllm(f"-ep {off}"), "--engine", "vllm@0.30.0") == {}
    assert "launch-flag-refused" in faults(vllm(f"{off} -ep"), "--engine", "vllm@0.30.0")


def test_a_dspark_line_may_leave_the_drafter_to_the_target(tmp_path):
    target = write_target(tmp_path / "target", dspark_block_size=5)
    line = f"sglang serve {target} --speculative-algorithm DSPARK"
    assert "launch-no-drafter" not in severities(validate(target, command=line))
    with pytest.raises(ForgeError, match="bundles"):
        validate(None, command=line)


@pytest.mark.parametrize(
    ("keys", "severity"),
    [(None, None), ({"dspark_block_size": 5}, None), ({"mtp_config": {}}, None), ({}, "error")],
)
def test_a_dspark_line_lacks_a_drafter_only_if_its_target_is_known_to_bundle_none(keys, severity):
    target = "/on/the/server" if keys is None else write_target(Path("target"), **keys)
    line = vllm(method="dspark", model=None).replace(TARGET, str(target))
    assert severities(doctor(line)).get("launch-no-drafter") == severity
    assert ("launch-no-drafter" if severity else "launch-drafter-differs") in faults(
        line, "drafter"
    )


@pytest.mark.parametrize("program", ["vllm serve", "sglang serve --model-path", "llama-server -m"])
def test_a_line_alone_is_told_which_flags_bring_in_a_drafter(program):
    line = f"{program} {TARGET}"
    (fix,) = [each.fix for each in doctor(line).findings if each.code == "launch-no-drafter"]
    flags = re.search(r"(-\S+ .*)\. DRAFTER is", fix)[1].replace("DRAFTER", "drafter")
    report = validate(None, command=f"{line} {flags}")
    assert (report.launch.drafter, report.launch.drafts) == ("drafter", 15)
    assert "launch-no-drafter" not in severities(report)


@pytest.mark.parametrize(
    ("line", "code", "severity"),
    [
        (vllm(num_speculative_tokens=16), "launch-draft-count", "warning"),
        (vllm(num_speculative_tokens=0), "launch-draft-count", "error"),
        (vllm(num_speculative_tokens=None), "launch-flag-refused", "error"),
        (vllm(method="eagle3"), "launch-no-drafter", "error"),
        (vllm("-tp 4", draft_tensor_parallel_size=2), "launch-flag-refused", "error"),
        (vllm(atention_backend="FLASH_ATTN"), "launch-flag-refused", "error"),
        (vllm(disable_padded_drafter_batch=False), "launch-flag-refused", "error"),
        (vllm("--spec-tokens 7"), "launch-flag-refused", "error"),
        (vllm("-tp 3"), "tensor-parallel-invalid", "error"),
        (vllm("-pp 2"), "launch-flag-refused", "error"),
        (vllm("-tp $FORGE_TEST_GPUS"), "launch-line-partly-read", "warning"),
        (vllm("--config more.yaml"), "launch-line-partly-read", "warning"),
        (vllm().replace(TARGET, "/no/such/model"), "target-not-checked", "warning"),
        (SGLANG, "launch-no-drafter", "error"),
        (f"{DFLASH} --speculative-num-steps 3", "launch-flag-refused", "error"),
        (f"{DFLASH} --pp-size 2", "launch-flag-refused", "error"),
        (f"{DFLASH} --speculative-num-draft-tokens 17", "launch-draft-count", "warning"),
    ],
)
def test_a_fault_of_the_line_is_named_alone(line, code, severity):
    assert faults(line) == {code: severity}


def test_vllm_knows_a_drafter_by_its_class_in_later_releases():
    line, refused = vllm(method=None), {"launch-no-drafter": "error"}  # no "dflash" in the path
    assert faults(line, "--engine", "vllm@0.33.0") == refused
    assert faults(line, "--engine", "vllm@0.34.0") == {}
    assert faults(vllm(method=None, model="Qwen/Qwen3-0.6B"), "drafter") == refused


def test_the_line_s_target_is_the_one_checked():
    assert "target-mismatch" in faults(vllm().replace(TARGET, "Qwen/Qwen3-8B"))


def test_a_flag_cures_a_known_fault(drafter):
    assert faults(vllm(), "--engine", "vllm@0.26.0") == {"engine-token-budget": "error"}
    assert faults(vllm("--max-num-seqs 16"), "--engine", "vllm@0.26.0") == {}
    write_drafter(drafter, changed({"max_position_embeddings": 40960}, TRUE))
    assert faults(DFLASH)["engine-context"] == "error"
    assert "engine-context" not in faults(f"{DFLASH} --context-len 32768")
    assert "engine-context" not in faults(f"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1 {DFLASH}")


def test_an_image_gives_the_release_and_a_mount_gives_the_drafter(drafter):
    server = vllm("--max-num-seqs 8", model="/d").removeprefix("vllm serve")
    line = f"docker run -v $(pwd)/drafter:/d vllm/vllm-openai:v0.20.1 {server}"
    assert "engine-taps-early" in faults(line)
    assert "engine-taps-early" not in faults(line, "--engine", "vllm@0.35.0")
    unmounted = line.replace(":/d ", ":/e ")
    assert "no mount" in refusal("validate", "--command", unmounted)["message"]


@pytest.mark.parametrize(
    ("options", "engine", "version", "said"),
    [
        ("vllm/vllm-openai:v0.25.1-aarch64", "vllm", "0.25.1", "info"),
        ("vllm/vllm-openai:v0.25.1", "vllm@0.25.1+cu129", "0.25.1", None),
        ("vllm/vllm-openai:v0.25.1", "vllm@0.28.0", "0.25.1", "warning"),
        ("nvcr.io/nvidia/vllm:26.01-py3", "vllm", None, "info"),
        ("vllm/vllm-openai:nightly", "vllm@0.28.0", None, None),
        (f"-v ./a.py:{PACKAGE}/a.py vllm/vllm-openai:v0.25.1", "vllm", "0.25.1+altered", "info"),
    ],
)
def test_the_report_says_what_the_image_tells_of_the_release(options, engine, version, said):
    options = f"-v .:/work -w /work {options}"
    line = f"docker run {options} {vllm('--max-num-seqs 8').removeprefix('vllm serve')}"
    report = validate("drafter", command=line, engine=engine)
    notes = {each.code: each.severity for each in report.findings}
    assert (report.launch.version, notes.get("launch-release")) == (version, said)
    assert report.ok == (version != "0.25.1" or said == "warning")  # it refuses mixed layers


def test_an_upgrade_stops_short_of_a_release_that_refuses_the_line(drafter):
    write_drafter(drafter, changed({"layer_types": ["full_attention"] * 5}))
    line = f"VLLM_USE_V2_MODEL_RUNNER=0 {vllm('--max-num-seqs 8')}"
    findings = validate(None, command=line, engine="vllm@0.21.0").findings
    (early,) = [each for each in findings if each.code == "engine-taps-early"]
    assert early.fix.startswith("Upgrade to vLLM 0.22.0 to 0.33.0: ")


def test_a_drafter_that_is_named_stands_in_for_the_line_s():
    line = vllm(model="/on/the/server")
    assert refusal("validate", "--command", line)["code"] == "file-not-found"
    assert faults(line, "drafter") == {}
    assert faults(f"vllm serve {TARGET}", "drafter") == {"launch-no-drafter": "error"}


def test_json_that_lost_its_quotes_is_named():
    line = f"vllm serve {TARGET} -sc {{method:dflash}}"
    for named in ([], ["drafter"]):
        assert "not a JSON object" in forge("validate", *named, "--command", line).text


def test_llama_cpp_s_default_of_three_drafts_is_named():
    line = "llama-server -m target.gguf -md drafter.gguf"
    report = validate("drafter", command=line, target=TARGET)
    assert [f.severity for f in report.findings if f.code == "launch-draft-count"] == ["info"]


def test_a_speculators_folder_may_stand_in_the_target_s_place(drafter):
    forge("export", drafter, "-t", TARGET, "--for", "speculators", "-o", "both")
    report = forge("validate", "--command", "vllm serve both", "--json").json
    assert (report["layout"], report["target"]) == ("speculators", TARGET)
    assert "launch-no-drafter" not in str(report["findings"])


def codes_and_lines(report):
    return {f.code: [q.line for q in f.evidence] for f in report.findings if f.severity != "info"}


@pytest.mark.parametrize("program", ["vllm serve", "sglang serve --model-path", "llama-server -m"])
@pytest.mark.parametrize("given", [None, "drafter"])
def test_a_drafter_is_not_a_model(program, given):
    found = codes_and_lines(validate(given, command=f"cd .\n{program} drafter"))
    assert found["drafter-as-model"] == [2]
    assert not {"launch-no-drafter", "target-not-checked"} & found.keys()


def test_a_published_drafter_is_known_as_one_without_the_hub():
    (first, *_) = validate("drafter", command=f"vllm serve {DRAFTER}").findings
    assert first.code == "drafter-as-model" and TARGET in first.fix
    assert refusal("validate", "--command", f"vllm serve {DRAFTER}")["code"] == "drafter-as-model"


def test_a_line_with_the_two_models_swapped_is_told_so():
    line = vllm(model="TARGET").replace(TARGET, "drafter").replace("TARGET", TARGET)
    assert "drafter-as-model" in faults(line)


def test_inspect_says_that_a_drafter_needs_its_target():
    assert "cannot run alone" in forge("inspect", "drafter").stdout


def test_a_line_that_serves_another_drafter_is_noticed_and_one_with_a_copy_is_not(drafter):
    write_drafter(copy := drafter.with_name("copy"))
    line = vllm(model="copy").replace(" -sc", " \\\n -sc")
    assert codes_and_lines(validate(drafter, command=line)) == {}
    fc = open_drafter(copy).checkpoint.tensors["fc.weight"]
    with fc.file.open("r+b") as stream:  # as further training would
        stream.seek(fc.offset + fc.nbytes // 2)
        stream.write(b"\x80\x3f")
    assert codes_and_lines(validate(drafter, command=line)) == {"launch-drafter-differs": [2]}
    config = json.loads((drafter / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    assert "rms_norm_eps" in str(validate(drafter, command=line).findings)


@pytest.mark.parametrize(
    ("program", "severity"),
    [("llama-server", "warning"), ("docker run ghcr.io/ggml-org/llama.cpp:server", "error")],
)
def test_a_fork_s_spelling_is_named_as_one(program, severity):
    line = f"{program} -m a.gguf -md drafter --spec-type ngram-mod,dflash --spec-dflash-cross-ctx 9"
    found = {f.code: f for f in validate("drafter", command=line).findings}
    assert "launch-no-drafter" not in found
    refused = found["launch-flag-refused"]
    assert refused.severity == severity
    assert "draft-dflash" in refused.fix and "--spec-dflash-cross-ctx" in refused.message
