"""The schedule that tune prints, on a real server."""

import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from dflash_forge.engines.client import Client
from dflash_forge.measure.prober import Prober
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS
from dflash_forge.measure.reports import ProbeSettings
from tests.commands.test_tune_under_load import stored
from tests.real_vllm.server import serving
from tests.support.cli import forge
from tests.support.reciting import VARIANTS, save_reciting_target, trained_drafter
from tests.support.targets import save_drafter

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

SECONDS = {1: {0: 1, 1: 1, 6: 1, 7: 9}, 3: {0: 1, 2: 1, 3: 9, 7: 9}, 8: {0: 1, 1: 9, 7: 9}}


def test_the_server_drafts_what_the_schedule_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    target = save_reciting_target(tmp_path / "target", stops=True)
    drafter = save_drafter(trained_drafter(**VARIANTS["dflash"]), tmp_path / "trained")
    report = forge("tune", drafter, "-t", target, *stored(tmp_path, SECONDS), "--json").json
    assert report["schedule"] == [[1, 1, 6], [2, 3, 2], [4, 8, 0]]
    assert forge(*shlex.split(report["export_command"])[1:]).status == 0
    drafts = {}
    with serving(report["command"], "0.36.0") as server:
        client = Client(server.url)
        prober = Prober(client, client.identify(), ProbeSettings(max_new_tokens=24))
        for load in SECONDS:
            before = client.counters()
            with ThreadPoolExecutor(load) as pool:  # one prompt, so that all end together
                replies = list(pool.map(prober.request, BUILT_IN_PROMPTS[:1] * load))
            counts = client.counters().since(before).counts
            steps = sum(each.tokens - 1 for each in replies) - counts.accepted
            drafts[load] = counts.drafted / max(steps, counts.steps)
    # The first request to arrive, and the last to end, take a step in a smaller batch.
    assert drafts == pytest.approx({1: 6, 3: 2, 8: 0}, abs=0.7)
