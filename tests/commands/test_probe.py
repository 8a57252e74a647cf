"""probe's verdict, its suspects, and its comparisons with stored reports."""

import json
import random
import shlex
from dataclasses import replace

import pytest

import dflash_forge
from dflash_forge.core.findings import ForgeError
from dflash_forge.measure.against import Against, ProbeResult
from dflash_forge.measure.prober import Exchange, Probed
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS
from dflash_forge.measure.reports import SmokeResult, StoredPrompt, read_report
from dflash_forge.measure.score import Acceptance, Score
from tests.support.cli import forge
from tests.support.engine_servers import (
    CHAT,
    ENGINES,
    LENGTH,
    LlamaCpp,
    Sglang,
    Vllm,
    finding,
    run_probe,
    warned,
    with_traffic,
)
from tests.support.fuzzing import CASES, mutated_values
from tests.support.models import random_drafter
from tests.support.targets import random_target, save_drafter, save_target
from tests.support.validate import write_drafter

OLD = {"/version": {"version": "0.20.1+cu128"}}
SYMPTOM = (1, 0, 0, 0, 0, 0) * 4  # with 15 drafts a step, 1.1% of them


@pytest.fixture
def drafter(qwen36_weights):
    dflash_forge.infer_config(qwen36_weights, "Qwen/Qwen3.6-27B", write=True)
    return qwen36_weights.parent


@pytest.mark.parametrize(
    ("server", "logged"),
    [
        (Vllm(SYMPTOM, 15), "Avg Draft acceptance rate: 1.1%"),
        (Sglang(SYMPTOM, 15), "accept rate: 0.01"),
        (LlamaCpp(SYMPTOM, 15, metrics=False), "draft acceptance = 0.01111"),
    ],
)
def test_one_percent_of_fifteen_drafts_is_broken(server, logged):
    outcome = run_probe(server)
    assert (outcome.status, outcome.json["verdict"]) == (1, "broken")
    assert outcome.json["acceptance_rate"] == pytest.approx(1 / 90)
    assert outcome.json["logged_as"] == logged


def test_a_weak_drafter_is_not_called_broken():
    assert run_probe(Vllm((0, 0, 1) * 4, 15)).json["verdict"] == "weak"


def test_a_faulty_release_is_the_first_suspect(drafter):
    with Vllm(SYMPTOM, 15, pages=OLD) as server:
        first = forge("probe", server.url, "--json")
        fix = finding(first, "verdict-broken")["fix"]
        assert fix.startswith("Suspect the engine first: vLLM 0.20.1")
        early = finding(first, "engine-taps-early")
        assert "0.22.0" in early["message"] and "0.22.0" not in early["fix"]  # it may not serve
        advised = fix.partition("dflash-forge ")[2].replace("DRAFTER", str(drafter))
        second = forge(*shlex.split(advised), "--json")
    assert second.json["checked_config"] == str(drafter)
    assert {"engine-taps-early", "engine-sliding-ignored"} <= set(second.codes)
    assert "engine-known-fault" not in second.codes


def test_a_nightly_is_only_suspected_of_the_faults_of_its_tag(drafter):
    nightly = {"/version": {"version": "0.19.1rc1.dev110+g0123abcde"}}
    for options in ([], ["--config", drafter]):
        outcome = run_probe(Vllm(SYMPTOM, 15, pages=nightly), *options)
        assert "may be newer" in finding(outcome, "engine-taps-early")["message"]
        assert "engine-too-old" not in outcome.codes  # it has started


def test_a_faulty_release_that_does_well_draws_no_warning():
    findings = run_probe(Vllm(pages=OLD)).json["findings"]
    assert {each["severity"] for each in findings} == {"info"}


def test_the_release_can_be_named_where_the_server_hides_it():
    assert "engine-taps-early" not in run_probe(Vllm(SYMPTOM, pages={})).codes
    assert "engine-taps-early" in run_probe(Vllm(SYMPTOM, pages={}), "--engine", "vllm@0.21").codes


def describing(engine, drafter, method="dflash"):
    if engine is Sglang:
        info = {"speculative_algorithm": method.upper(), "speculative_draft_model_path": drafter}
        return Sglang(SYMPTOM, pages={"/server_info": {"version": "1.0.1", **info}})
    spec = f"SpeculativeConfig(method={method!r}, model={drafter!r}, num_spec_tokens=7)"
    config = f"model='Qwen/Qwen3.6-27B', speculative_config={spec}, tokenizer='x'"
    return Vllm(SYMPTOM, pages={**Vllm.pages, "/server_info": {"vllm_config": config}})


@pytest.mark.parametrize("engine", [Vllm, Sglang])
def test_the_config_that_the_server_names_is_checked(drafter, engine):
    config = json.loads((drafter / "config.json").read_text())
    config["dflash_config"]["mask_token_id"] = 10**6
    (drafter / "config.json").write_text(json.dumps(config))
    outcome = run_probe(describing(engine, str(drafter)))
    assert outcome.json["checked_config"] == str(drafter)
    assert any("mask" in code for code in outcome.codes)
    assert "weights-not-checked" in run_probe(describing(engine, str(drafter / "gone"))).codes
    assert run_probe(describing(engine, str(drafter), "mtp")).codes == ["verdict-broken"]


def test_another_drafters_config_is_not_sent_to_export(drafter):
    config = json.loads((drafter / "config.json").read_text())
    config |= {"hidden_size": 4096, "intermediate_size": 12288}
    (drafter / "config.json").write_text(json.dumps(config))
    outcome = run_probe(Vllm(SYMPTOM, 15, pages=OLD), "--config", drafter)
    assert "infer-config" in finding(outcome, "verdict-broken")["fix"]


def test_a_config_that_cannot_be_read_is_refused_before_any_prompt(tmp_path):
    outcome = run_probe(server := Vllm(), "--config", tmp_path / "gone")
    assert (outcome.codes, server.bodies) == (["file-not-found"], [])


def test_sampling_flags_reach_the_server():
    flags = "--thinking --temperature 0.7 --top-p 0.8 --top-k 20 --min-p 0.05 --seed 3"
    run_probe(server := Vllm(), *flags.split())
    sent = [server.bodies[0][key] for key in ("temperature", "top_p", "top_k", "min_p", "seed")]
    assert sent == [0.7, 0.8, 20, 0.05, 3]
    assert server.bodies[0]["chat_template_kwargs"] == {"enable_thinking": True, "thinking": True}


@pytest.mark.parametrize(
    "flags",
    [
        "--temperature nan",
        "--top-p 0",
        "--watch -1",
        "--watch 1 --no-thinking",
        "--fail-on-loss",
        "--min-acceptance 0.5",
    ],
)
def test_bad_options_are_refused_before_any_request(flags):
    outcome = run_probe(server := Vllm(), *flags.split())
    assert (outcome.codes, server.requests) == (["option-invalid"], [])


def test_a_running_server_is_not_told_that_it_fails_to_start(tmp_path):
    write_drafter(tmp_path / "drafter")
    options = (tmp_path / "drafter", "--engine", "vllm@0.20.1")
    assert "engine-token-budget" in forge("validate", *options, "--json").codes
    codes = run_probe(Vllm(accepted=(0,) * 20), "--config", *options).codes
    assert "engine-taps-early" in codes
    assert "engine-token-budget" not in codes
    assert "engine-not-verified" not in run_probe(LlamaCpp(), "--config", options[0]).codes


@pytest.fixture
def earlier(tmp_path):
    def save(server, *arguments):
        (tmp_path / "earlier.json").write_text(run_probe(server, *arguments).stdout)
        return "--against", tmp_path / "earlier.json"

    return save


def test_an_earlier_run_is_replayed_and_compared(earlier, tmp_path):
    (tmp_path / "p.txt").write_text("one\ntwo\nthree")
    against = earlier(Sglang((1,) * 8), "--prompts", tmp_path / "p.txt", "--temperature", 0.5)
    other = run_probe(server := Vllm(), *against).json["against"]
    assert [
        (body["messages"][0]["content"], body["temperature"]) for body in server.bodies[:3]
    ] == [(text, 0.5) for text in ("one", "two", "three")]
    assert (other["difference"], other["outcome"], other["paired_prompts"]) == (1.25, "better", 3)
    assert run_probe(Sglang((1,) * 8), *against).json["against"]["outcome"] == "cannot tell apart"
    assert run_probe(Vllm(), *against, "--temperature", 0).codes == ["report-mismatch"]


def test_watched_runs_compare_in_acceptance_alone(earlier):
    against = earlier(with_traffic(Vllm((0, 1) * 4)), "--watch", 0.01)
    outcome = run_probe(with_traffic(Vllm()), "--watch", 0.01, *against)
    other = outcome.json["against"]
    assert (other["outcome"], other["speed_ratio"]) == ("better", None)
    assert (warned(outcome), outcome.status) == (["runs-not-paired"], 0)


def test_a_server_without_speculation_is_a_baseline_for_speed(earlier):
    other = run_probe(Vllm(), *earlier(Vllm(speculating=False))).json["against"]
    assert other["difference"] is None
    assert other["speed_interval"][0] < other["speed_ratio"] < other["speed_interval"][1]


@pytest.mark.parametrize("gate", [("--fail-on-loss",), ("--max-loss", 10)])
def test_a_loss_fails_the_gate(earlier, gate):
    against = earlier(Vllm((7, 7, 6, 4, 7, 5, 5)))
    fallen = run_probe(Vllm(), *against, *gate)
    assert (fallen.status, warned(fallen)) == (1, ["loses-to-first"])
    assert run_probe(Vllm(), *against).status == 0
    assert run_probe(Vllm((7, 7, 6, 4, 7, 5, 5)), *against, *gate).status == 0
    assert "gate-undecided" in run_probe(Vllm(speculating=False), *against, *gate).codes


def test_other_prompts_cannot_pass_a_gate(earlier, tmp_path):
    (tmp_path / "easy.txt").write_text("one\ntwo\nthree\nfour")
    options = (*earlier(Vllm()), "--prompts", tmp_path / "easy.txt")
    assert run_probe(Vllm((7,) * 8), *options).status == 0
    assert run_probe(Vllm((7,) * 8), *options, "--max-loss", 10).status == 1


def test_counts_that_held_other_traffic_are_no_baseline(earlier):
    outcome = run_probe(Vllm(), *earlier(Vllm(others=lambda number: number in (2, 3, 4))))
    assert outcome.json["against"]["difference"] == 0


@pytest.mark.parametrize("watch", [(), ("--watch", 0.01)])
@pytest.mark.parametrize(("least", "codes"), [(3.2, []), (3.3, ["acceptance-too-low"])])
def test_a_length_below_the_minimum_fails(watch, least, codes):
    outcome = run_probe(
        with_traffic(Vllm()) if watch else Vllm(), *watch, "--min-acceptance", least
    )
    assert (warned(outcome), outcome.status) == (codes, len(codes))


@pytest.mark.parametrize(
    ("server", "options"),
    [
        (Vllm(), ("--watch", 0.01)),
        (Vllm(others=lambda number: True), ()),
        (Vllm((7,) * 8, text="!" * 64), ()),
    ],
)
def test_a_minimum_is_not_passed_without_a_figure_to_trust(server, options):
    outcome = run_probe(server, *options, "--min-acceptance", 1)
    assert (outcome.status, outcome.codes[-1]) == (1, "gate-undecided")


@pytest.mark.parametrize("text", ["!" * 64, "", None])
def test_repeated_or_empty_replies_are_a_fault_and_never_better(earlier, text):
    outcome = run_probe(Vllm((7,) * 8, text=text), *earlier(Vllm()))
    report = outcome.json
    assert (outcome.status, report["verdict"]) == (1, "inconclusive")
    assert warned(outcome) == ["replies-degenerate"]
    assert {report["against"][key] for key in ("outcome", "speed_outcome")} == {"cannot tell apart"}


class Varying(Sglang):
    """`replies` gives the steps, the text and the prompt's length for each request in turn."""

    def answer(self, path, body):
        if path != CHAT:
            return super().answer(path, body)
        self.accepted, self.text, length = self.replies[len(self.bodies)]
        reply = super().answer(path, body)
        reply["usage"]["prompt_tokens"] = length
        return reply


def test_one_repeated_reply_is_left_out_of_this_run_and_of_a_later_comparison(earlier):
    against = earlier(Varying(replies=[((7,) * 8, "", 9), *[((1, 3) * 4, "Fine.", 9)] * 7]))
    report = json.loads(against[1].read_text())
    assert (report["acceptance_length"], report["verdict"]) == (3, "healthy")
    assert run_probe(Sglang((1, 3) * 4), *against).json["against"]["difference"] == 0


def test_a_reply_that_is_all_reasoning_is_not_empty():
    class Thinking(Vllm):
        def extend(self, reply, body):
            reply["choices"][0]["message"]["reasoning"] = "Let me work this out."
            return reply

    assert run_probe(Thinking(text=None)).json["verdict"] == "healthy"


def test_the_interval_is_as_wide_as_the_prompts_differ_however_long_the_replies():
    replies = [((drafts,) * 500, "Fine.", 9) for drafts in (1, 5) * 4]
    low, high = run_probe(Varying(replies=replies)).json["acceptance_interval"]
    assert low < 3 < 5 < high


def test_acceptance_that_falls_with_context_is_found():
    def probed(*lengths):
        steps = [(4,) * 30] * 6 + [(1,) * 30, (0,) * 30]
        replies = [(each, "Fine.", size) for each, size in zip(steps, lengths, strict=True)]
        return run_probe(Varying(replies=replies))

    falling, level = probed(*[20] * 6, 3000, 12_000), probed(*[20] * 8)
    assert (warned(falling), falling.status) == (["acceptance-falls-with-context"], 1)
    assert (falling.json["verdict"], level.json["verdict"]) == ("inconclusive", "healthy")


def test_a_healthy_length_is_not_said_to_clear_the_config():
    assert "smoke" in finding(run_probe(Vllm()), "verdict-healthy")["fix"]


def test_a_run_on_another_model_is_refused_before_any_prompt(earlier):
    against = earlier(Vllm(model="meta-llama/Llama-3.3-70B-Instruct"))
    outcome = run_probe(server := Vllm(model="Qwen/Qwen3-8B"), *against)
    assert (outcome.codes, server.bodies) == (["report-mismatch"], [])


def test_the_speed_interval_covers_the_true_ratio():
    draw, covered = random.Random(0), 0
    for _ in range(400):
        costs = [(each, draw.uniform(1, 3)) for each in BUILT_IN_PROMPTS]
        samples = [Exchange(p, "", 48, cost * draw.gauss(1, 0.1), None) for p, cost in costs]
        stored = tuple(
            StoredPrompt(label=p.label, new_tokens=48, seconds=2 * cost * draw.gauss(1, 0.1))
            for p, cost in costs
        )
        low, high = Against.of(
            Probed(Score(), samples), ProbeResult("weak", results=stored), ""
        ).speed_interval
        covered += low < 2 < high
    assert 0.91 < covered / 400 < 0.99


def test_the_turns_of_one_conversation_give_no_speed_interval():
    turns = [replace(each, conversation=0) for each in BUILT_IN_PROMPTS]
    stored = tuple(StoredPrompt(label=p.label, new_tokens=48, seconds=2) for p in turns)
    probed = Probed(Score(), [Exchange(p, "", 48, 1, None) for p in turns])
    against = Against.of(probed, ProbeResult("weak", results=stored), "")
    assert (against.speed_ratio, against.speed_interval) == (2, None)


@pytest.mark.parametrize("name", ENGINES)
def test_a_dead_drafter_fails(name):
    outcome = run_probe(ENGINES[name](accepted=(0,) * 20))
    assert (outcome.status, outcome.json["verdict"]) == (1, "broken")
    assert (outcome.json["acceptance_length"], outcome.json["drafts_per_step"]) == (1.0, 7)


@pytest.fixture
def smoke(tmp_path):
    def write(verdict, lengths, **changes):
        messages = [[{"role": "user", "content": f"Question {n}"}] for n in range(8)]
        report = {
            "format": "dflash-forge-smoke",
            "version": 1,
            "verdict": verdict,
            **Acceptance.of(lengths * 8, 7).to_json(),
            "settings": {"max_new_tokens": 33, "thinking": True, "temperature": 0.5, "top_p": 0.9},
            "prompts": [{"messages": each, "text": "Sure, here it is."} for each in messages],
            **changes,
        }
        (tmp_path / "smoke.json").write_text(json.dumps(report))
        return "--smoke", tmp_path / "smoke.json"

    return write


GOOD = [1, 2, 4, 8, 1, 3, 6, 1]


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize(
    ("verdict", "lengths", "accepted", "diagnosis", "code", "status"),
    [
        ("healthy", GOOD, (0, 1, 3, 7, 0, 2, 4, 0), "agrees", "engine-agrees", 0),
        ("healthy", GOOD, (0, 1, 0, 0, 0, 1, 0, 0), "engine", "engine-misuses-drafter", 1),
        ("healthy", GOOD, (0, 1, 3, 7, 0, 2, 1, 0), "engine", "engine-misuses-drafter", 1),
        ("healthy", GOOD, (1, 0), "inconclusive", "probe-inconclusive", 0),
        ("broken", [1] * 8, (0,) * 8, "drafter", "drafter-at-fault", 1),
        ("weak", [1, 1, 2], (0, 0, 1), "drafter", "drafter-at-fault", 0),
        ("broken", [1] * 8, (3,) * 8, "inconclusive", "probe-inconclusive", 0),
    ],
)
def test_the_fault_is_placed(smoke, name, verdict, lengths, accepted, diagnosis, code, status):
    outcome = run_probe(ENGINES[name](accepted), *smoke(verdict, lengths))
    assert (outcome.json["diagnosis"], outcome.status) == (diagnosis, status)
    assert outcome.codes == [code, "report-unchecked"]


@pytest.mark.parametrize(
    ("verdict", "lengths", "accepted", "said", "status"),
    [
        ("misconfigured", GOOD, (0, 1, 3, 7, 0, 2, 5, 0), "misconfigured", 1),
        ("misconfigured", GOOD, (0, 1, 3, 3, 0, 2, 2, 0), "misconfigured", 1),
        ("weak", [1, 1, 2], (0, 0, 1) * 4, "weak", 0),
    ],
)
def test_smokes_own_advice_is_passed_on(smoke, verdict, lengths, accepted, said, status):
    own = {"code": f"verdict-{verdict}", "message": "Its reason.", "fix": "Its advice."}
    outcome = run_probe(Vllm(accepted), *smoke(verdict, lengths, findings=[own]))
    report, blame = outcome.json, finding(outcome, "drafter-at-fault")
    assert (report["verdict"], report["diagnosis"], outcome.status) == (said, "drafter", status)
    assert (blame["fix"], blame["message"].endswith("Its reason.")) == ("Its advice.", True)


def test_a_modest_length_is_healthy_once_smoke_has_cleared_the_config(smoke):
    accepted, cleared = (0, 1, 2, 1) * 2, smoke("healthy", [1, 2, 3, 2])
    assert run_probe(Vllm(accepted)).json["verdict"] == "inconclusive"
    assert run_probe(Vllm(accepted), *cleared).json["verdict"] == "healthy"


def test_a_config_that_was_mended_since_smoke_is_not_blamed(smoke):
    outcome = run_probe(Vllm((1, 2, 3, 7, 1, 2, 5, 1)), *smoke("misconfigured", GOOD))
    assert (outcome.json["diagnosis"], outcome.status) == ("inconclusive", 0)


def test_a_smoke_report_of_another_config_is_refused(smoke, drafter):
    config = json.loads((drafter / "config.json").read_text())
    assert (
        run_probe(Vllm(), *smoke("healthy", GOOD, config=config), "--config", drafter).status == 0
    )
    config["dflash_config"]["mask_token_id"] -= 1
    outcome = run_probe(Vllm(), *smoke("healthy", GOOD, config=config), "--config", drafter)
    assert outcome.codes == ["report-mismatch"]


def test_smokes_prompts_and_settings_are_replayed(smoke):
    run_probe(server := Vllm(), *smoke("healthy", GOOD))
    last = server.bodies[-1]
    assert (last["messages"][0]["content"], last["max_tokens"]) == ("Question 7", 33)
    assert last["chat_template_kwargs"] == {"enable_thinking": True, "thinking": True}
    assert (last["temperature"], last["top_p"], last["top_k"]) == (0.5, 0.9, -1)


def test_settings_survive_a_tool_that_writes_integers_as_floats(smoke):
    run_probe(
        server := Vllm(), *smoke("healthy", GOOD, settings={"max_new_tokens": 8.0, "top_k": 5.0})
    )
    assert (server.bodies[0]["max_tokens"], server.bodies[0]["top_k"]) == (8, 5)


def test_other_settings_than_smokes_do_not_blame_the_engine(smoke):
    outcome = run_probe(Vllm((0, 1) * 4), *smoke("healthy", GOOD), "--temperature", 1.5)
    assert outcome.json["diagnosis"] == "inconclusive"


def test_a_small_gap_on_other_text_proves_nothing(smoke):
    server = Varying(replies=[((drafts,) * 8, "Something else", 9) for drafts in (1, 1, 2, 3) * 2])
    assert run_probe(server, *smoke("healthy", GOOD)).json["diagnosis"] == "inconclusive"


def test_other_text_is_the_first_suspect(smoke):
    outcome = run_probe(
        Vllm((0,) * 8, text="<think> Let me see"), *smoke("healthy", GOOD, drafter="d")
    )
    fix = outcome.json["findings"][0]["fix"]
    assert fix.startswith("Likely causes: its replies differ")
    assert "--engine vllm@0.36.0" in fix


@pytest.mark.parametrize(
    ("engine", "advice"),
    [(LlamaCpp, "--spec-draft-n-max 7"), (Sglang, "--speculative-num-draft-tokens 8")],
)
def test_too_few_drafts_are_named_as_the_cause(smoke, engine, advice):
    outcome = run_probe(engine((0, 1, 3, 3, 0, 2, 3, 0), width=3), *smoke("healthy", GOOD))
    assert (outcome.json["diagnosis"], outcome.codes[0]) == ("engine", "draft-count-differs")
    assert advice in outcome.json["findings"][0]["fix"]


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"version": 2}, "format-too-new"),
        ({"format": "dflash-forge-probe"}, "report-invalid"),
        ({"acceptance_length": "high"}, "report-invalid"),
        ({"settings": {"max_new_tokens": 8.5}}, "report-invalid"),
        ({"prompts": [{"messages": [1]}]}, "report-invalid"),
    ],
)
def test_a_bad_smoke_report_is_refused_before_any_request(smoke, changes, code):
    outcome = run_probe(server := Vllm(), *smoke("healthy", GOOD, **changes))
    assert (outcome.codes, server.requests) == ([code], [])


def test_the_screen_shows_the_figures_and_keeps_prompts_plain(tmp_path, smoke):
    (tmp_path / "prompts.txt").write_text("[bold]hi\x1b[2J\n")
    with Vllm() as server:
        arguments = ("--prompts", tmp_path / "prompts.txt", *smoke("healthy", GOOD))
        shown = forge("probe", server.url, *arguments).text
    assert "[bold]hi\\x1b[2J 3.25 8" in shown
    assert "settings-differ" in shown


def test_a_page_is_replaced_only_with_force(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# dflash-forge probe report\n")
    assert (run_probe(server := Vllm(), "--report", page).codes, server.requests) == (
        ["output-exists"],
        [],
    )
    assert run_probe(Vllm(), "--report", page, "--force").status == 0
    assert "| Acceptance length | 3.25 " in page.read_text()


def test_a_page_that_cannot_be_written_does_not_cost_the_figures(tmp_path):
    (tmp_path / "file").touch()
    outcome = run_probe(Vllm(), "--report", tmp_path / "file" / "page.md")
    assert (warned(outcome), outcome.json["acceptance_length"]) == (["output-unwritable"], LENGTH)


def test_the_report_that_smoke_writes_is_understood(tmp_path):
    pair = (
        save_drafter(random_drafter(), tmp_path / "drafter"),
        save_target(random_target(), tmp_path / "target"),
    )
    smoked = dflash_forge.smoke(*pair, prompts=["one", "two"], max_new_tokens=5).to_json()
    (tmp_path / "smoke.json").write_text(json.dumps(smoked))
    found = run_probe(server := Vllm(), "--smoke", tmp_path / "smoke.json").json
    assert (found["config"], found["smoke"]["verdict"]) == (smoked["config"], smoked["verdict"])
    assert [each["label"] for each in found["prompts"]] == ["one", "two"]
    assert server.bodies[0]["max_tokens"] == 5


def test_fuzzed_smoke_reports_are_read_or_refused(tmp_path):
    seed = {
        "version": 1,
        "verdict": "weak",
        "acceptance_length": 1.5,
        "per_position": [0.3, 0.2],
        "settings": {"max_new_tokens": 8, "temperature": 0.0},
        "prompts": [{"messages": [{"role": "user", "content": "Hi"}], "text": "Hello"}],
    }
    read = 0
    for report in mutated_values([seed]):
        (tmp_path / "smoke.json").write_text(json.dumps(report))
        try:
            smoke = read_report(tmp_path / "smoke.json", "report-invalid", smoke=SmokeResult)
        except ForgeError:
            continue
        assert smoke.length_with(1) <= smoke.acceptance_length
        assert all(isinstance(prompt.label, str) for prompt in smoke.prompts)
        read += 1
    assert CASES / 10 < read < CASES
