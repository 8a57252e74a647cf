"""Exit statuses and JSON, as scripts written for an earlier release read them."""

import signal
import threading

import pytest

from tests.release import surface
from tests.support.checkpoints import write_target
from tests.support.cli import forge
from tests.support.engine_servers import Vllm


@pytest.mark.parametrize("name", surface.COMMANDS)
def test_json_keeps_its_keys_and_types(name, pinned):
    outcome = surface.run(f"{surface.COMMANDS[name]} --json")
    assert outcome.status == pinned["status"], outcome.stdout
    now = surface.key_paths(outcome.json)
    assert [path for path in pinned["keys"] if path not in now] == []
    changed = {
        path: value
        for path, value in surface.nodes(outcome.json)
        if path in pinned["keys"] and not surface.fits(value, pinned["keys"][path].split())
    }
    assert changed == {}
    assert list(surface.schema_faults(outcome.json, pinned["schema"])) == []


@pytest.mark.parametrize("style", ["", "--json"])
@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("validate drafter -t target", 0),
        ("diff drafter drafter", 0),
        ("diff drafter other", 1),
        ("validate inferred/config.json -w drafter -t shallow", 1),
        ("inspect missing.safetensors", 2),
        ("inspect drafter --no-such-flag", 2),
        ("infer-config drafter -t target -o inferred/config.json", 2),
    ],
)
def test_exit_statuses(files, tmp_path, line, status, style):
    write_target(tmp_path / "shallow", hidden=16, layers=2, vocab=96)
    assert surface.run(f"{line} {style}").status == status


def test_ctrl_c_gives_130(files):
    def press(handler):
        if len(server.requests) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with Vllm(override=press) as server:
        outcome = forge("probe", server.url, "--json")
    assert (outcome.status, outcome.codes) == (130, ["interrupted"])
