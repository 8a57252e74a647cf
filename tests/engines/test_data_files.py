"""What a slip in an engine's TOML file could break."""

import inspect
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from dflash_forge.engines.engine import ENGINE_NAMES, engine_named
from dflash_forge.engines.faults import Effect
from dflash_forge.engines.setup import Launch, Setup, Weights
from dflash_forge.engines.versions import version_numbers
from dflash_forge.rules.case import Case
from dflash_forge.rules.engine_view import setup_of
from scripts.build_faults_page import PAGE, faults_page
from tests.support.loader_cases import write_case


@pytest.fixture(params=ENGINE_NAMES)
def engine(request):
    return engine_named(request.param)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return Case.open(*write_case(tmp_path_factory.mktemp("pair"), "plain"))


def facts_of(fault):
    in_braces = re.findall(r"'\{(\w+)\}'", str([fault.workaround, fault.reads]))
    return [*(name for name, _, _ in fault.when), *in_braces]


def test_every_bound_is_a_release_that_was_read_or_an_older_one(engine):
    assert engine.releases[-1] == engine.version
    oldest = version_numbers(engine.releases[0])
    for fault in engine.known_faults:
        for bound in filter(None, (fault.since, fault.until, fault.fixed)):
            assert bound in engine.releases or () < version_numbers(bound) < oldest, fault.id
        assert not fault.fixed or version_numbers(fault.since) < version_numbers(fault.fixed)


def test_every_fault_has_an_effect_a_code_a_condition_and_a_way_out(engine):
    codes = (PAGE.parent / "findings.md").read_text()
    for fault in engine.known_faults:
        assert fault.effect in get_args(Effect), fault.id
        assert f"`{fault.code}`" in codes, fault.id
        assert fault.when or fault.predicate or fault.id.endswith("/no-dflash"), fault.id
        assert fault.fixed or fault.fix or fault.workaround, fault.id


def test_every_fact_can_be_looked_up(engine, case):
    """Also those behind a condition that is seldom true."""
    setup = setup_of(engine, case, Weights(case.checkpoint, frozenset()), Launch(7))
    for fault in engine.known_faults:
        for name in facts_of(fault):
            fault.fact(setup, name)
        if fault.predicate:
            inspect.signature(fault.functions[fault.predicate]).bind(setup, **fault.given)
        fault.cure(setup)


def test_no_name_in_an_engine_s_module_hides_an_attribute_of_the_setup(engine):
    attributes = {*dir(Setup), *Setup.__annotations__}
    assert not attributes & {name for name in engine.known_faults[0].functions if name[0] != "_"}


def test_only_the_engine_that_is_asked_for_is_read():
    script = (
        "import sys; from dflash_forge.engines.release import Release; "
        "sys.addaudithook(lambda event, given: event == 'open' and print(given[0])); "
        "Release.parse('sglang')"
    )
    opened = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    read = {Path(path).stem for path in opened if path.endswith(".toml")}
    assert read == {"common", "sglang"}


def test_the_manual_lists_the_tables():
    assert PAGE.read_text() == faults_page(), "run python -m scripts.build_faults_page"
