"""Opening a Case, checking it, and curing it."""

import pytest

from dflash_forge import ForgeError, validate
from dflash_forge.core.findings import REMOVE, Cure
from dflash_forge.engines.client import Client
from dflash_forge.rules.case import Case
from dflash_forge.rules.check import RULES, check, remarks
from tests.support.validate import (
    FAULTS,
    GONE,
    MASK,
    TARGET,
    TRUE,
    changed,
    severities,
    write_config,
    write_drafter,
)


def refusal_of(call):
    with pytest.raises(ForgeError) as raised:
        call()
    return raised.value.finding.code


def test_rule_ids_are_unique_and_an_empty_case_has_no_fault():
    assert len({rule.id for rule in RULES}) == len(RULES)
    assert check(Case()).findings == ()


def test_the_server_is_looked_at_before_the_drafter_is_fetched(hub, tmp_path):
    hub.repos["me/drafter", "main"] = write_drafter(tmp_path / "repo")
    client = Client(hub.url)

    def unreachable(*_, **__):
        raise ForgeError("server-unreachable", "No answer.", "")

    client.connect = unreachable
    opening = lambda: Case.open_each(["me/drafter"], TARGET, server=client, download=True)  # noqa: E731
    assert refusal_of(opening) == "server-unreachable"
    assert hub.bytes_sent < 5_000_000


def test_any_of_several_drafters_may_record_the_target(qwen36_weights, tmp_path):
    noted = write_drafter(
        tmp_path / "noted", TRUE | {"dflash_forge": {"version": 1, "target": TARGET, "assumed": []}}
    )
    bare, other = Case.open_each([qwen36_weights, noted])
    assert bare.target.name == other.target.name == TARGET
    assert (bare.config_source, other.config_source) == ("inferred", str(noted / "config.json"))
    assert "config-inferred" in {found.code for found in remarks(bare)}
    assert refusal_of(lambda: Case.open_each([qwen36_weights])) == "target-not-given"


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("four taps", "config-value-invalid"),
        ("head_dim 160", "shape-mismatch"),
        ("no mask", "config-key-missing"),
    ],
)
def test_a_reading_refuses_what_cannot_run(tmp_path, name, code):
    assert (
        refusal_of(Case.open(write_drafter(tmp_path, FAULTS[name].config), TARGET).reading) == code
    )


def test_a_reading_refuses_rope_that_does_not_fit_the_heads_of_the_weights(tmp_path):
    scaling = {"rope_type": "longrope", "short_factor": [1.0], "long_factor": [1.0]}
    for changes in ({"rope_scaling": scaling}, {"partial_rotary_factor": 0.15}):
        folder = write_drafter(tmp_path, changed({"head_dim": GONE, **changes}))
        assert refusal_of(Case.open(folder, TARGET).reading) == "config-value-invalid"


def test_a_measuring_command_hears_of_its_engine_but_of_no_error(tmp_path):
    folder = write_drafter(tmp_path, FAULTS["duplicate taps"].config)
    case = Case.open(folder, TARGET, engine="vllm@0.20.1")
    assert severities(check(case))["taps-duplicate"] == "error"
    found = {each.code: each.severity for each in remarks(case)}
    assert found["taps-duplicate"] == found["engine-taps-early"] == "warning"


@pytest.mark.parametrize("name", FAULTS)
def test_a_cure_mends_its_finding_and_leads_to_no_error(tmp_path, name):
    case = Case.open(write_drafter(tmp_path, FAULTS[name].config, FAULTS[name].weights), TARGET)
    cured = [found for found in check(case).findings if found.cure]
    after = severities(check(case.cured(*(found.cure for found in cured))))
    assert not cured or after == {}


def test_an_engine_s_fault_is_cured_by_its_flag(tmp_path):
    case = Case.open(write_drafter(tmp_path), TARGET, engine="vllm@0.26.0")
    (fault,) = (found for found in check(case).findings if found.code == "engine-token-budget")
    assert fault.code not in severities(check(case.cured(fault.cure)))


def test_a_cure_sets_and_removes_keys_and_moves_to_a_release():
    cure = Cure(keys={"a.b": [1], "c": REMOVE}, release="vllm@0.29.0")
    cured = Case().with_config({"c": 1, "d": 2}).cured(cure)
    assert (cured.config.keys, str(cured.release)) == ({"d": 2, "a": {"b": [1]}}, "vLLM 0.29.0")


def test_two_faults_that_share_a_code_keep_their_own_severity_and_fix(tmp_path):
    config = changed({"intermediate_size": GONE, "vocab_size": GONE})
    report = validate(write_config(tmp_path / "a.json", config), engine="speculators")
    stopping, other = (each for each in report.findings if each.code == "config-key-missing")
    assert (stopping.severity, other.severity) == ("error", "warning")
    assert "vocab_size" in stopping.fix and "intermediate_size" in other.fix
    assert "vocab_size" not in other.message


def test_an_engine_s_own_fix_is_kept_beside_the_rule_s(tmp_path):
    report = validate(write_config(tmp_path / "a.json", changed({MASK: GONE})), engine="llama.cpp")
    (stop,) = report.engines[0].stops
    assert report.findings[0].code == stop.code
    assert stop.fix in report.findings[0].fix and "recover" in report.findings[0].fix
