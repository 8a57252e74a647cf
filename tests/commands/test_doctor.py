"""doctor on each mix of things. The engines' own logs are in tests/engines and tests/real_vllm."""

import gzip
import io
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import dflash_forge
from tests.support.cli import assert_fits_schema, forge, refusal
from tests.support.engine_servers import Vllm
from tests.support.logs import vllm

TARGET = "Qwen/Qwen3.6-27B"
NO_MASK = (
    "ValueError: Model config must specify `dflash_config.mask_token_id`, `mask_token_id`, "
    "`dspark_noise_token_id`, `pard_token`, or `ptd_token_id` for parallel drafting."
)
AFTERMATH = "RuntimeError: Engine core initialization failed. See root cause above."
SERVING = "INFO:     Application startup complete."


def said(text):
    return vllm(text).rstrip()


def start(version="0.36.0", drafter="/gone/drafter", **arguments):
    settings = {"method": "dflash", "model": str(drafter), "num_speculative_tokens": 15}
    arguments = {"model": TARGET, "speculative_config": settings, **arguments}
    return [said(f"vLLM API server version {version}"), said(f"non-default args: {arguments}")]


def metrics(length, steps=200):
    accepted, drafted = round(steps * (length - 1)), 15 * steps
    return said(
        f"SpecDecoding metrics: Mean acceptance length: {length:.2f}, Accepted throughput: "
        f"{accepted / 10:.2f} tokens/s, Drafted throughput: {drafted / 10:.2f} tokens/s, "
        f"Accepted: {accepted} tokens, Drafted: {drafted} tokens, "
        f"Avg Draft acceptance rate: {accepted / drafted:.1%}"
    )


def raised(error, module="vllm/v1/engine/core.py"):
    frame = f'  File "/opt/dflash-env/site-packages/{module}", line 1, in run'
    return ["Traceback (most recent call last):", frame, "    go()", error]


def log(*lines, name="vllm.log"):
    Path(name).write_text("\n".join(lines) + "\n")
    return name


def doctor(*things):
    outcome = forge("doctor", *things, "--json")
    assert_fits_schema(outcome.json, "doctor")
    assert outcome.status == int(
        bool(outcome.json["cause"]) or "error" in [f["severity"] for f in outcome.json["findings"]]
    )
    return outcome.json


def cause(*things):
    return (doctor(*things)["cause"] or {}).get("code")


def commands(report):
    return [shlex.split(step) for step in report["cure"] if not step.startswith("# ")]


def edit(drafter, change):
    config = json.loads((drafter / "config.json").read_text())
    change(config)
    (drafter / "config.json").write_text(json.dumps(config, indent=2))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


@pytest.fixture
def drafter(qwen36_weights):
    folder = qwen36_weights.parent / "drafter"
    folder.mkdir()
    dflash_forge.infer_config(
        qwen36_weights.rename(folder / "model.safetensors"), TARGET, write=True
    )
    return folder


def line(drafter, more=""):
    settings = json.dumps({"method": "dflash", "model": str(drafter), "num_speculative_tokens": 15})
    return f"vllm serve {TARGET} {more} --speculative-config '{settings}'"


def test_a_banner_and_one_metrics_line_name_the_faults_and_the_release_to_move_to():
    report = doctor(log(said("vLLM API server version 0.20.1"), metrics(1.165)))
    codes = [each["code"] for each in report["findings"]]
    assert codes[0] == report["cause"]["code"] == "engine-taps-early"
    assert {"engine-sliding-ignored", "verdict-weak"} <= {*codes}
    assert [each["line"] for each in report["evidence"]] == [1, 2]
    assert commands(report) == [["pip", "install", "vllm==0.36.0"]]


@pytest.mark.parametrize("version", ["0.24.0", "0.36.0", "0.21.1rc1.dev5+gabcdef0"])
def test_a_fault_that_may_not_hold_is_no_cause(version):
    assert cause(log(*start(version), SERVING, *[metrics(4.5)] * 8)) is None


def test_low_acceptance_blames_no_field():
    report = doctor(log(*start(), SERVING, metrics(1.02)))
    assert report["cause"]["code"] == "verdict-broken"
    assert commands(report)[0][:3] == ["dflash-forge", "smoke", "/gone/drafter"]


def test_lines_are_pooled_by_their_counts():
    report = doctor(log(*start(), metrics(9, steps=2), metrics(1.01, steps=1000)))
    assert report["acceptance"]["acceptance_length"] == pytest.approx(1028 / 1002, abs=0.01)
    assert [round(each["acceptance_length"]) for each in report["over_time"]] == [9, 1]


def test_a_collapse_is_not_hidden_by_the_pooled_length():
    report = doctor(log(*start(), *[metrics(5)] * 20, *[metrics(1)] * 4))
    assert (report["cause"]["code"], report["evidence"][0]["line"]) == ("acceptance-fell", 23)
    assert cause(log(*start(), *[metrics(5)] * 20, metrics(1))) is None


def test_the_first_cause_counts_and_not_what_follows_it():
    report = doctor(log(*start(), *raised(NO_MASK), *raised(AFTERMATH)))
    assert (report["cause"]["code"], report["evidence"][0]["line"]) == ("mask-missing", 6)
    assert commands(report)[0][1] == "recover"


def test_an_unknown_failure_has_no_cause():
    report = doctor(log(*start(), *raised("OddError: odd"), *raised(AFTERMATH)))
    assert (report["cause"], report["cure"]) == (None, [])
    assert report["evidence"][0]["text"] == "OddError: odd"
    assert "drafting" not in report["findings"][0]["message"]  # though a folder is so named
    assert "Cannot tell" in forge("doctor", "vllm.log").stdout


def test_an_error_in_the_files_is_not_the_cause_of_a_failure_elsewhere(drafter):
    edit(drafter, lambda config: config.update(hidden_size=512))
    assert cause(log(*start(drafter=drafter), *raised("OddError: odd"))) is None
    in_drafter = raised("OddError: odd", "vllm/model_executor/models/qwen3_dflash.py")
    assert cause(log(*start(drafter=drafter), *in_drafter)) is not None


def test_an_error_that_the_server_outlived_is_no_fault():
    name = log(*start(), SERVING, *raised("OddError: odd"), *[metrics(4.5)] * 8)
    assert forge("doctor", name).status == 0


def test_a_second_log_does_not_make_an_outlived_error_fatal():
    outlived = log(*start(), SERVING, *raised("OddError: odd"), *[metrics(4.5)] * 8)
    other = log(said("Loading weights took 1.00 seconds"), name="worker.log")
    assert forge("doctor", outlived, other).status == 0
    died = log(*raised("OddError: odder"), name="worker.log")
    assert doctor(outlived, died)["evidence"][0]["text"] == "OddError: odder"


def test_a_start_that_was_mended_is_not_judged():
    assert cause(log(*start(), *raised(NO_MASK), *start(), SERVING, metrics(4.5))) is None


def test_the_cure_of_a_drafter_that_the_log_names_mends_it(drafter):
    edit(drafter, lambda config: config.update(architectures=["DFlashModel"]))
    error = "ValueError: Model architectures ['DFlashModel'] are not supported for now."
    report = doctor(log(*start(drafter=drafter), *raised(error)))
    assert [Path(each["source"]).name for each in report["evidence"]] == ["vllm.log", "config.json"]
    ((_, *command),) = commands(report)
    assert forge(*command).status == 0
    assert cause(drafter, "--engine", "vllm") is None
    assert commands(doctor("vllm.log")) == []  # all that is left is to start it again


def test_a_release_that_serves_is_not_said_to_refuse():
    assert cause(log(*start("0.19.1"))) == "engine-too-old"
    assert cause(log(*start("0.19.1"), SERVING, *[metrics(4.5)] * 8)) is None


def test_a_flag_that_the_release_refuses_needs_no_drafter():
    assert cause(line("/gone", "--pipeline-parallel-size 2"), "vllm@0.29.0") is not None
    assert cause(line("/gone"), "vllm@0.29.0") is None


def test_each_thing_is_taken_for_what_it_is(drafter):
    Path("serve").write_text(line(drafter))
    Path("saved").write_bytes(gzip.compress("\n".join(start(drafter=drafter)).encode()))
    Path("checked.json").write_text(forge("validate", drafter, "--json").stdout)
    report = doctor("serve", "saved", drafter, TARGET, "checked.json", "vllm@0.36.0")
    kinds = [each["kind"] for each in report["things"]]
    assert kinds == ["launch", "log", "drafter", "target", "report", "release"]
    assert report["cause"] is None
    assert [each["rule"] for each in report["unchecked"]] == ["acceptance"]


def test_it_runs_every_rule_that_validate_does(drafter):
    edit(drafter, lambda config: config["dflash_config"].update(target_layer_ids=[1, 16, 99]))
    validated = forge("validate", "--command", line(drafter), "--json").json
    report = doctor(line(drafter))
    assert report["checked"] == validated["checked"]
    assert report["cause"] == validated["findings"][0]
    assert "target_layer_ids" in report["evidence"][0]["text"]


def test_a_config_and_weights_may_come_apart(drafter):
    (drafter / "config.json").rename("mine.json")
    assert cause(drafter) == "config-not-found"
    assert cause("mine.json", drafter / "model.safetensors") is None


def test_a_damaged_config_is_a_cause_and_no_refusal(drafter):
    (drafter / "config.json").write_text('{"hidden_size": ')
    assert cause(drafter) == "json-invalid"


def test_with_no_argument_it_looks_in_the_current_folder(drafter, monkeypatch):
    assert refusal("doctor")["code"] == "file-not-found"
    log("ValueError: of some other program", name="train.log")
    Path("serve.sh").write_text(line(drafter))
    log(*start(drafter=drafter), *raised(NO_MASK))
    assert sorted(each["name"] for each in doctor()["things"]) == ["serve.sh", "vllm.log"]
    monkeypatch.chdir(drafter)
    assert [each["kind"] for each in doctor()["things"]] == ["drafter"]


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(NO_MASK.encode("utf-16"))))
    assert cause("-", "-") == "mask-missing"
    monkeypatch.setattr(sys, "stdin", None)
    assert refusal("doctor", "-")["code"] == "file-empty"


@pytest.mark.parametrize(
    ("content", "code"),
    [("", "file-empty"), ("Dear diary", "file-unrecognised"), ("\0\1\2", "file-unrecognised")],
)
def test_what_is_none_of_these_is_refused(content, code):
    Path("thing.txt").write_text(content)
    assert refusal("doctor", "thing.txt")["code"] == code


@pytest.mark.parametrize("name", ["gone.log", "logs/gone.log", "my logs/gone.log", "./gone/"])
def test_a_missing_file_is_no_host_and_no_hub_id(name):
    assert refusal("doctor", name)["code"] == "file-not-found"


def test_a_server_is_measured(drafter):
    with Vllm((0,) * 24, 15) as server:
        report = doctor(url := server.url, drafter)
    assert report["cause"]["code"] == "verdict-broken"
    assert commands(report)[0][-2:] == ["--server", url]
    # It is gone now, and the log tells why.
    assert cause(url, log(*start(), *raised(NO_MASK))) == "mask-missing"


def stored_smoke(verdict, *findings, **keys):
    report = {"format": "dflash-forge-smoke", "version": 1, "verdict": verdict, **keys}
    Path("smoke.json").write_text(json.dumps({**report, "findings": findings}))
    return "smoke.json"


def test_a_good_smoke_and_a_dead_server_blame_the_engine():
    name = log(*start(), SERVING, metrics(1.02))
    assert cause(name, stored_smoke("healthy")) == "engine-misuses-drafter"


def test_a_stored_finding_is_a_cause_unless_it_is_of_another_config(drafter):
    found = {"code": "verdict-misconfigured", "severity": "error", "message": "Wrong mask."}
    config = json.loads((drafter / "config.json").read_text())
    name = stored_smoke("misconfigured", found, config=config)
    assert cause(name, drafter) == "verdict-misconfigured"
    edit(drafter, lambda config: config.update(rms_norm_eps=1e-5))
    assert cause(name, drafter) != "verdict-misconfigured"


def test_nothing_in_a_log_or_a_report_runs_when_the_cure_is_pasted():
    fix = "Run `dflash-forge inspect a; touch ran`.\ntouch ran"
    stored = stored_smoke("broken", {"code": "verdict-broken", "severity": "error", "fix": fix})
    named = log(*start(drafter="/gone/`touch ran`$(touch ran)'"), *raised(NO_MASK))
    for thing in (stored, named):
        script = "\n".join(["dflash-forge() { :; }", *doctor(thing)["cure"]])
        subprocess.run(["bash", "-c", script], check=True)
    assert not Path("ran").exists()


def test_the_page_names_no_folder_host_or_secret():
    secret = "hunter2-hunter2"
    lines = start(drafter="/home/someone/drafter", api_key=[secret], host="10.1.2.3")
    error = f"OSError: 10.1.2.3:29500 refused /home/someone/x with {{'api_key': '{secret}'}}"
    forge("doctor", log(*lines, *raised(error)), "--report", "page.md")
    page = Path("page.md").read_text()
    assert "OSError" in page
    assert not any(private in page for private in (secret, "someone", "10.1.2.3"))


@pytest.mark.parametrize("command", [["probe"], ["validate"], ["validate", "--command"]])
def test_other_commands_point_a_log_to_doctor(command):
    assert "dflash-forge doctor vllm.log" in refusal(*command, log(*start()))["fix"]


@pytest.mark.slow
def test_it_loads_no_torch(drafter):
    code = (
        "import sys, dflash_forge as f; f.doctor(*sys.argv[1:]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, log(*start(drafter=drafter))], check=True)


@pytest.mark.parametrize(("accepted", "code"), [(3, "verdict-broken"), (200, None)])
def test_a_rate_without_steps_can_only_condemn(accepted, code):
    rate = f"draft acceptance rate = {accepted / 900:.5f} ({accepted:5} accepted /   900 generated)"
    assert cause(log(rate)) == code


def test_a_fault_of_an_echoed_line_is_quoted_from_the_log():
    report = doctor(log("", "", *start("0.29.0", pipeline_parallel_size=2)))
    assert report["cause"]["code"] == "launch-flag-refused"
    assert sorted(each["line"] for each in report["evidence"]) == [3, 4]


def test_a_log_of_another_launch_is_noticed():
    report = doctor(log(*start(drafter="/gone/old")), line("/gone/new"))
    assert "log-of-other-launch" in [each["code"] for each in report["findings"]]


@pytest.mark.parametrize(
    ("pasted", "code"),
    [
        (NO_MASK.replace(" must ", " must\n"), "mask-missing"),
        (
            "AttributeError: 'QKVParallelLinear' object has no attribute 'weight'\n"
            '  File "models/qwen3_dflash.py", line 1, in _build_fused_kv_buffers',
            "engine-quantization",
        ),
        (metrics(1.3, steps=400).replace(", Drafted t", ",\nDrafted t"), "verdict-weak"),
        (metrics(1.01).partition("tokens/s, ")[2], "verdict-broken"),
        ("Image: vllm/vllm-openai:v0.21.0\n" + metrics(2.2), "engine-taps-early"),
    ],
)
def test_a_paste_may_be_wrapped_cut_or_out_of_order(pasted, code):
    assert cause(log(pasted)) == code


def test_a_thing_that_is_not_understood_is_left_out():
    report = doctor(log(NO_MASK), log("Dear diary", name="notes.txt"))
    assert (report["things"][1]["kind"], report["cause"]["code"]) == ("unknown", "mask-missing")


def test_a_fault_of_the_line_is_not_the_cause_of_an_unknown_crash():
    report = doctor(log("RuntimeError: odd"), f"vllm serve {TARGET}")
    assert (report["cause"], report["evidence"][0]["text"]) == (None, "RuntimeError: odd")


def test_a_log_outranks_a_launch_file_that_it_contradicts():
    report = doctor(f"vllm serve {TARGET}", log(*start(), SERVING, metrics(1.02)))
    assert report["cause"]["code"] == "verdict-broken"


def test_a_running_server_outranks_the_log_of_a_failed_start():
    with Vllm((4,) * 24, 15) as server:
        assert cause(server.url, log(*start(), *raised(NO_MASK))) is None


def test_a_sound_drafter_does_not_clear_a_line_that_serves_another(drafter):
    other = shutil.copytree(drafter, "other", ignore=shutil.ignore_patterns("*.safetensors"))
    edit(Path(other), lambda config: config.update(hidden_size=512))
    assert cause(drafter, line("./other")) == "launch-drafter-differs"


def test_a_log_that_ends_during_the_start_is_not_passed_in_silence():
    assert "Cannot tell" in forge("doctor", log(*start())).stdout


@pytest.mark.parametrize("more", [["models/typo"], ["--engine", "vllm@0.21.0"], [""]])
def test_what_the_user_names_must_be_usable(more):
    assert forge("doctor", log(*start()), *more).status == 2


def test_one_drafter_may_be_given_in_several_ways(drafter):
    assert cause(drafter, drafter, *drafter.iterdir()) is None


def test_a_script_brings_its_settings_file(drafter):
    Path("serve.yaml").write_text(f"model: {TARGET}\ndtype: bfloat16\n")
    Path("serve.sh").write_text(line(drafter, "--config serve.yaml"))
    assert doctor("serve.sh", "serve.yaml")["launch"]["dtype"] == "bfloat16"


def test_a_cluttered_folder_gives_only_what_is_about_a_server():
    Path("logs").mkdir()
    log(*start(), *raised(NO_MASK), name="logs/vllm.log")
    Path("config.json").write_text('{"theme": "dark"}')
    Path("requirements.txt").write_text("vllm==0.21.0\n")
    Path("notes.txt").write_text("Don't run vllm serve (yet\n")
    assert [each["name"] for each in doctor()["things"]] == ["logs/vllm.log"]
    assert cause("logs/vllm.log", "notes.txt") == "mask-missing"


def test_another_error_in_the_files_does_not_take_over_the_logs_evidence(drafter):
    edit(drafter, lambda config: config.update(head_dim=64))
    assert cause(log(*start(drafter=drafter), *raised(NO_MASK))) == "mask-missing"


def test_a_server_that_drafts_well_by_another_method_has_no_cause():
    lines = [each.replace("'dflash'", "'eagle3'") for each in start()]
    assert cause(log(*lines, SERVING, *[metrics(3.5)] * 8)) is None


def test_a_build_of_unknown_age_is_not_said_to_have_a_fault():
    assert cause(log(*start("0.1.dev1+g1234567"), metrics(1.02))) == "verdict-broken"


def test_a_drafter_that_the_line_names_is_missed_only_where_its_folder_is_here(drafter):
    assert cause(line(drafter.with_name("typo"))) == "file-not-found"
    assert cause(line("/gone/drafter")) is None
    (drafter / "model.safetensors").unlink()
    assert cause(line(drafter)) == "checkpoint-not-found"


@pytest.mark.parametrize(
    "config", [None, {"architectures": ["Qwen3ForCausalLM"], "hidden_size": 8}]
)
def test_the_cure_of_weights_without_a_config_of_their_own(drafter, config):
    (drafter / "config.json").unlink()
    if config:
        (drafter / "config.json").write_text(json.dumps(config))
    for program, *words in commands(doctor(drafter, TARGET)):
        if program == "mv":
            Path(words[0]).rename(words[1])
        else:
            assert forge(*words).status == 0
    assert cause(drafter) is None


def test_an_empty_stream_or_an_archive_beside_a_log():
    Path("vllm.err").touch()
    assert cause(log(NO_MASK), "vllm.err") == "mask-missing"
    Path("logs.zip").write_bytes(b"PK\3\4")
    assert refusal("doctor", "logs.zip")["fix"] == "Unpack it first."


def test_a_known_error_after_an_unknown_crash_is_not_its_cause():
    port = "OSError: [Errno 98] Address already in use"
    assert cause(log(*raised(port))) == "not-the-drafter"
    assert cause(log(*raised("OddError: odd"), *raised(port))) is None


def test_a_script_that_loses_its_drafter_to_a_stray_space(drafter):
    Path("serve.sh").write_text(line(drafter, "\\ \n"))
    assert cause("serve.sh") == "launch-line-rejoined"


def test_what_ended_the_server_comes_before_what_it_outlived():
    outlived = raised("torch.OutOfMemoryError: CUDA out of memory.")
    report = doctor(log(*start(), SERVING, *outlived, metrics(4), *raised("OddError: odd")))
    assert (report["cause"], report["evidence"][0]["text"]) == (None, "OddError: odd")


@pytest.mark.parametrize(
    "words",
    [
        "Model architectures … are not supported",
        "There is no module or parameter named",
        "no attribute 'prepare_for_decode'",
        "too many values to unpack",
        "wrong number of tensors",
        "Received 58 parameters not in model",
        "Assertion 'index < size' failed in the draft kernel",
    ],
)
def test_the_words_of_an_error_are_never_passed_or_refused(words):
    report = doctor(words)
    assert report["findings"][0]["severity"] == "error"
    assert report["evidence"][0]["text"] == words


def test_a_message_of_any_engine_names_none():
    report = doctor("RuntimeError: CUDA error: an illegal memory access was encountered")
    assert "--engine" not in json.dumps(report)


def test_a_forks_flag_is_the_likeliest_cause_of_a_line_alone():
    assert cause("llama-server -m t.gguf --draft-model d.gguf") == "launch-flag-refused"


def test_a_broken_launch_file_stops_doctor_only_without_a_log():
    Path("serve.sh").write_text("vllm serve 'a/b")
    assert refusal("doctor", "serve.sh", TARGET)["code"] == "launch-line-unreadable"
    assert cause("serve.sh", log(NO_MASK)) == "mask-missing"


def test_a_drafter_on_the_hub_is_mended_in_a_copy(drafter, hub):
    edit(drafter, lambda config: config.update(head_dim=64))
    hub.repos["org/drafter", "main"] = drafter
    (download, (_, *repair)) = commands(doctor("org/drafter"))
    assert download == ["hf", "download", "org/drafter", "--local-dir", "drafter"]
    Path("drafter").symlink_to(drafter)
    assert forge(*repair).status == 0
    assert cause("drafter") is None


def test_a_drafter_as_the_model_is_no_target_that_cannot_be_tapped(drafter):
    untapped = raised("AssertionError: Model instance must inherit from EagleModelMixin")
    resolved = said("Resolved architecture: DFlashDraftModel")
    assert cause(log(*start(), resolved, *untapped)) == "drafter-as-model"
    assert cause(log(*start(model=str(drafter)), *untapped)) == "drafter-as-model"


@pytest.mark.parametrize(("length", "code"), [(1.0, "vocab-mismatch"), (4.5, None)])
def test_a_vocabulary_that_the_release_copes_with_is_no_cause(drafter, length, code):
    edit(drafter, lambda config: config.update(vocab_size=300_000))
    assert cause(log(*start(drafter=drafter), SERVING, *[metrics(length)] * 8)) == code
