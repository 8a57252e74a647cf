from pathlib import Path

import pytest
from dflash.model import build_target_layer_ids

from benchmarks.leave_one_out import markdown, trials
from dflash_forge.config.model import even_taps
from dflash_forge.drafters.inference import are_usable_taps, conventional_taps

TRIALS = trials()


@pytest.mark.parametrize("trial", TRIALS, ids=lambda trial: trial.reference.name)
def test_without_its_record_nothing_wrong_is_called_known(trial):
    truth = trial.reference.values
    for name, field in trial.fields.items():
        assert field.source in ("shape", "target", "assumed")
        if field.source != "assumed" and name in truth:
            assert field.value == truth[name], name
    taps = truth["target_layer_ids"]
    if list(taps) == build_target_layer_ids(trial.target.num_hidden_layers, len(taps)):
        assert trial.fields["target_layer_ids"].value == taps


def test_the_table_in_the_docs_is_current():
    assert (
        markdown(TRIALS).splitlines()[-1]
        in (Path(__file__).parents[2] / "docs/figures.md").read_text()
    )


def test_the_tap_rule_is_z_labs_and_never_repeats_a_layer():
    for depth in range(1, 130):
        for count in range(1, min(depth, 12) + 1):
            assert list(even_taps(depth, count)) == build_target_layer_ids(depth, count)
            choice = conventional_taps(depth, count)
            for taps in (choice.value, *choice.alternatives):
                assert len(taps) == count and are_usable_taps(taps, depth)


def test_the_other_tap_rules_are_offered():
    assert (5, 19, 33, 47, 61) in conventional_taps(64, 5).alternatives
    assert (1, 16, 31, 46) in conventional_taps(64, 4).alternatives
