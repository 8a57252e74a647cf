"""Spoil a sound setup, follow the first advice again and again, and arrive at no error."""

import random
import re
import shlex
from dataclasses import replace

import pytest

from dflash_forge import ForgeError, export, validate
from dflash_forge.config.dialects import read_stated, write_speculators
from dflash_forge.core.findings import has_error
from dflash_forge.drafters.registry import TABLE
from dflash_forge.engines.engine import engine_named
from dflash_forge.engines.release import Release
from dflash_forge.rules import check as checking
from dflash_forge.rules.case import Case
from dflash_forge.rules.check import check
from tests.support.checkpoints import drafter_shapes, write_sparse
from tests.support.cli import forge
from tests.support.validate import (
    FAULTS,
    TARGET,
    TRUE,
    changed,
    published_configs,
    write_config,
    write_drafter,
)

SPECULATORS = write_speculators(read_stated(TRUE, "true", TABLE), TARGET)
SIZES = ("hidden_size", "num_hidden_layers", "intermediate_size", "head_dim", "vocab_size")
RELEASES = [f"{name}@{each}" for name in ("vllm", "sglang") for each in engine_named(name).releases]


def errors(findings):
    return [each for each in findings if each.severity == "error"]


def spoilt(rng):
    """A config with up to three reported faults and two wrong sizes, and the kind of weights."""
    faults = [FAULTS[name] for name in rng.sample(sorted(FAULTS), rng.randint(0, 3))]
    config = TRUE
    for fault in faults:
        config = changed(fault.changes, config)
    for name in rng.sample(SIZES, rng.choice([0, 0, 1, 2])):
        config = changed({name: rng.choice([2 * TRUE[name], str(TRUE[name]), None])}, config)
    return config, "dflash2" if any(fault.weights == "dflash2" for fault in faults) else "plain"


def follow(folder, release):
    """The first error's cure or its command; where a value is asked for, `validate --fix`'s."""
    flags = {}
    for _ in range(12):
        case = replace(Case.open(folder, TARGET), release=release, added_flags=flags)
        if not (faults := errors(check(case).findings)):
            return
        if cure := faults[0].cure:
            case = case.cured(cure)
            assert len(errors(check(case).findings)) < len(faults), faults[0]
            write_config(folder / "config.json", case.config.file.raw)
            release, flags = case.release, case.added_flags
            continue
        findings = faults[:1] if "infer-config" in faults[0].fix else ()
        findings = findings or validate(folder, target=TARGET, fix=True).findings
        commands = re.findall(
            r"`dflash-forge (infer-config .+?)`", " ".join(f.fix for f in findings)
        )
        if commands:
            assert forge(*shlex.split(commands[0])).status == 0
        elif faults[0] in check(replace(Case.open(folder, TARGET), release=release)).findings:
            # Only the user knows a value from training, and the advice has to ask for that one.
            asked = f"{faults[0].message} {faults[0].fix}"
            known = re.search("[Tt]ap|mask|sliding_window|layer_types|theta|rotary|block", asked)
            assert known, faults[0]
            write_config(folder / "config.json", TRUE)
    raise AssertionError(f"The advice goes in a circle: {faults[0]}")


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_the_first_advice_leads_to_no_error(tmp_path, seed):
    rng = random.Random(seed)
    for number in range(40 if seed else 8):
        folder = write_drafter(tmp_path / str(number), *spoilt(rng))
        follow(folder, Release.parse(rng.choice(RELEASES)) if rng.random() < 0.7 else None)


@pytest.mark.slow
def test_no_published_config_is_offered_a_cure_that_brings_an_error(shared):
    rng, tried = random.Random(0), 0
    for path, target in published_configs(shared):
        for release in rng.sample(RELEASES, 4):
            case = Case.open(path, target, engine=release)
            findings = check(case).findings
            for cure in (each.cure for each in findings if each.cure):
                after, tried = errors(check(case.cured(cure)).findings), tried + 1
                assert {f.code for f in after} <= {f.code for f in errors(findings)}, (path, cure)
    assert tried > 20


def finding(code, folder, engine):
    (found,) = (
        f for f in check(Case.open(folder, TARGET, engine=engine)).findings if f.code == code
    )
    return found


def test_an_upgrade_comes_with_the_change_that_the_new_release_needs(tmp_path):
    folder = write_drafter(tmp_path, FAULTS["window switched off"].config)
    upgrade = finding("engine-sliding-ignored", folder, "vllm@0.21.0")
    assert (upgrade.cure.release, upgrade.cure.keys) == (
        "vllm@0.26.0",
        {"use_sliding_window": True},
    )
    assert "0.26.0" in upgrade.fix and "use_sliding_window" in upgrade.fix


def test_an_upgrade_into_a_crash_is_not_offered(tmp_path):
    folder = write_drafter(tmp_path, FAULTS["null window"].config)
    ignored = finding("engine-sliding-ignored", folder, "vllm@0.22.0")
    assert not ignored.cure and "Upgrade" not in ignored.fix and "sliding_window" in ignored.fix
    budget = finding("engine-token-budget", folder, "vllm@0.22.0")
    assert budget.fix.startswith("Use --max-num-batched-tokens") and not budget.cure.release
    cautions = validate(folder, target=TARGET, engine="vllm@0.22.0").engines[0].cautions
    assert {ignored.fix, budget.fix} <= {each.fix for each in cautions}


def test_a_repair_that_brings_an_error_is_left_out(tmp_path):
    config = changed(FAULTS["the target's architectures"].changes | {"head_dim": 64})
    report = validate(write_drafter(tmp_path, config, "dflash2"), target=TARGET, engine="vllm")
    assert [each.key for each in report.repairs] == ["head_dim"]
    (foreign,) = (each for each in report.findings if each.code == "architectures-foreign")
    assert not foreign.cure and "infer-config" in foreign.fix


def test_a_sound_case_is_checked_once(tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "findings_alone", None)
    assert not has_error(check(Case.open(write_drafter(tmp_path), TARGET, engine="vllm")).findings)


@pytest.mark.parametrize("target", ["Qwen/Qwen3-8B", None])
@pytest.mark.parametrize("engine", ["sglang", "llama.cpp"])
def test_another_drafter_s_config_is_sent_to_infer_config_alone(tmp_path, engine, target):
    write_config(tmp_path / "config.json", SPECULATORS)  # it records its own target
    write_sparse(tmp_path / "model.safetensors", drafter_shapes(4096, 6, 32, 8, 128, 12288, 4))
    advice = [each.fix for each in validate(tmp_path, target=target, engine=engine).findings]
    if target:
        for run in (
            Case.open(tmp_path, target).reading,
            lambda: export(tmp_path, tmp_path / "out", engine=engine, target=target),
        ):
            with pytest.raises(ForgeError) as refused:
                run()
            advice.append(refused.value.finding.fix)
    commands = re.findall("`dflash-forge (.+?)`", " ".join(advice))
    assert {command.split()[0] for command in commands} == {"infer-config"}
    assert forge(*shlex.split(commands[0].replace("TARGET", "Qwen/Qwen3-8B"))).status == 0
    assert validate(tmp_path).ok
