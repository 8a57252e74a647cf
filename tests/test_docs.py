"""The manual says what the code does."""

import ast
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from scripts.build_reference_pages import reference_pages
from tests.support.cli import forge

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]
GENERATED = ("commands", "json", "python", "findings", "engine-faults")
SESSIONS = re.findall(r"```console\n(.*?)```", README, re.S)


def run_session(session):
    """Run each `$` line. Every line shown under it, `...` apart, must be in its output."""
    for step in session.split("$ ")[1:]:
        command, *shown = step.splitlines()
        program, *arguments = shlex.split(command, comments=True)
        assert program == "dflash-forge"
        outcome = forge(*arguments)
        assert outcome.status == 0, outcome.text
        printed = outcome.text.replace(str(Path.cwd()), "/models")
        for line in shown:
            for part in line.split("..."):
                assert " ".join(part.split()) in printed


@pytest.fixture
def beside_bare_weights(qwen36_weights, monkeypatch):
    monkeypatch.chdir(qwen36_weights.parent)
    qwen36_weights.rename("drafter.safetensors")


def test_the_readme_goes_from_bare_weights_to_a_launch_command(beside_bare_weights):
    run_session(SESSIONS[0])
    assert Path("served/model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.model
def test_the_demo_and_what_the_readme_shows_of_it(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    dry_run = ["make", "-s", "-n", "-C", ROOT, "-o", ".venv/.ready", "demo"]
    for line in subprocess.check_output(dry_run, text=True).splitlines():
        program, *arguments = shlex.split(line)
        if program.endswith("dflash-forge"):
            outcome = forge(*arguments)
            assert outcome.status == 0, outcome.text
        else:
            subprocess.run([program, *arguments], check=True)
    assert "verdict-healthy" in outcome.text


def test_the_python_example(beside_bare_weights):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.S)
    names = {}
    exec(example, names)
    claims = re.findall(r"^(.+)  # (.+)$", example, re.M)
    assert claims
    for expression, value in claims:
        assert eval(expression, names) == ast.literal_eval(value)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / file if file else page
        assert linked.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.+)$", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_reference_pages_are_current():
    stale = [path.name for path, text in reference_pages().items() if path.read_text() != text]
    assert not stale, "run python -m scripts.build_reference_pages"


def test_the_readme_leads_to_every_page():
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in README] == []


def test_pages_that_the_source_names_exist():
    sources = [
        path for folder in ("dflash_forge", "scripts") for path in ROOT.glob(f"{folder}/**/*.py")
    ]
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_manual_stays_short():
    written = [page for page in PAGES if page.stem not in (*GENERATED, "CHANGELOG")]
    assert sum(len(page.read_text().split()) for page in written) < 15_000
