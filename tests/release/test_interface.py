"""Names, parameters, flags and codes may be added. None that was released may change or go."""

import pytest
from packaging.version import Version

import dflash_forge as api
from tests.release import surface


@pytest.fixture
def interface(release):
    return surface.load(release / "interface.json")


# Their defaults became None, so that a prompt file or the length of the replies can decide.
LEFT_OPEN = ("thinking", "temperature", "timeout")


def as_released(name, default_now, default_then):
    """A required value may gain a default: every caller of the release passes it."""
    is_left_open = default_now == "None" and name.split("-")[-1] in LEFT_OPEN
    return default_then if default_then == surface.REQUIRED or is_left_open else default_now


def assert_accepts_the_same_calls(old, new, where, *, added=("KEYWORD_ONLY",)):
    names = {name: default for name, _, default in old}
    new = [[name, kind, as_released(name, default, names.get(name))] for name, kind, default in new]
    assert [each for each in new if each[0] in names] == old, where
    positional = [each for each in old if each[1].startswith("POSITIONAL")]
    assert new[: len(positional)] == positional, where
    for name, kind, default in new:
        if name not in names:
            assert kind in added and default != surface.REQUIRED, f"{where}: {name}"


def test_the_version_is_new_and_the_changelog_has_it(release):
    assert Version(api.__version__) > Version(release.name)
    assert f"## {api.__version__}\n" in (surface.ROOT / "CHANGELOG.md").read_text()


def test_the_library(interface):
    assert not set(interface["library"]) - set(api.__all__)
    for name, old in interface["library"].items():
        new = surface.public(name)
        if "fields" not in old:
            assert_accepts_the_same_calls(old["parameters"], new["parameters"], name)
            continue
        added = ("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD")
        assert_accepts_the_same_calls(old["parameters"], new["parameters"], name, added=added)
        assert new["fields"][: len(old["fields"])] == old["fields"], name
        for member, parameters in old["members"].items():
            where, now = f"{name}.{member}", new["members"].get(member)
            assert member in new["members"] or member in new["fields"], where
            assert (now is None) == (parameters is None), where
            if parameters is not None:
                assert_accepts_the_same_calls(parameters, now, where)


def test_the_command_line(interface):
    commands = surface.command_line()
    for name, old in interface["commands"].items():
        new, count = commands[name], len(old["arguments"])
        assert new["arguments"][:count] == old["arguments"], name
        for flag, (*facts, spellings) in old["flags"].items():
            assert flag in new["flags"], f"{name} {flag}"
            *facts_now, spellings_now = new["flags"][flag]
            facts_now[0] = as_released(flag, facts_now[0], facts[0])
            assert facts_now == facts and set(spellings) <= set(spellings_now), f"{name} {flag}"
        defaults = [default for _, default, _ in new["arguments"][count:]]
        defaults += [f[0] for f in new["flags"].values() if not set(f[-1]) & set(old["flags"])]
        assert surface.REQUIRED not in defaults, name


def test_the_finding_codes(interface):
    """One goes only where its cause is gone, and the changelog says so."""
    changelog = (surface.ROOT / "CHANGELOG.md").read_text()
    gone = set(interface["findings"]["codes"]) - set(surface.finding_codes())
    assert [code for code in gone if f"`{code}`" not in changelog] == []


@pytest.mark.parametrize("name", surface.CALLS)
def test_the_attributes_of_reports(name, pinned):
    report = surface.call(name)
    assert pinned["attributes"]
    assert [path for path in pinned["attributes"] if not surface.reaches(report, path)] == []


def test_a_refusal_carries_its_finding(files):
    with pytest.raises(api.ForgeError) as raised:
        api.inspect("missing.safetensors")
    assert isinstance(raised.value.finding, api.Finding)
    assert raised.value.finding.code == "file-not-found"
