"""smoke keeps every layer for only as many texts as there is room for."""

from pathlib import Path

import pytest
import torch

from dflash_forge import smoke
from dflash_forge.measure import excerpt
from dflash_forge.measure.runner import Runner
from dflash_forge.measure.texts import TextOptions
from dflash_forge.rules.case import Case
from dflash_forge.targets.machine import PlacementOptions
from tests.support.traces import NEW, PROMPTS


@pytest.mark.parametrize("how", ["live", "generated", "written"])
def test_the_excerpt_holds_transformers_own_states(pair, monkeypatch, how):
    monkeypatch.setattr(excerpt, "MOST_TEXTS", 3)
    case, placement = Case.open(pair.drafter, pair.target), PlacementOptions.parse(device="cpu")
    source = {"text": pair.text} if how == "written" else {"prompts": PROMPTS}
    options, reading = TextOptions.parse(**source, max_new_tokens=NEW), case.reading()
    with Runner(case.target, options, placement) as runner:
        runner.keeps_excerpt = True
        (runner.run_live if how == "live" else runner.prepare)([reading])
        whole, some = runner.trace, runner.excerpt
        assert (len(whole.texts), set(whole.layers)) == (4, set(reading.layers))
        assert some.texts.items == whole.texts.items[:3]
        states = pair.states(some.texts[2].tokens[:-1])[1:]
        for layer, expected in enumerate(states):
            torch.testing.assert_close(some.hidden(2, layer), expected, atol=2e-3, rtol=1e-3)
    assert not Path(some.path).parent.exists()


def test_without_room_for_it_the_length_is_measured_and_nothing_is_cleared(pair, monkeypatch):
    monkeypatch.setattr(excerpt, "MOST_BYTES", 0)
    report = smoke(pair.drafter, pair.target, text=pair.text, device="cpu")
    assert (report.verdict, report.rivals) == ("inconclusive", ())
    assert report.acceptance_length == pair.live["acceptance_length"]
