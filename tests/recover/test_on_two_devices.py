import pytest

from dflash_forge import recover
from dflash_forge.targets.devices import GIB
from tests.support.recover import TRUTH
from tests.support.simulated_gpus import WrongDevice, simulated_gpus


def search(planted, **simulation):
    with simulated_gpus([8 * GIB] * 2, **simulation) as gpus:
        options = {"trace": planted.trace, "gpus": [0, 1], "dtype": "bfloat16"}
        return recover(planted.drafter, planted.target, **options), gpus


def test_the_whole_search_runs_on_a_gpu_in_bfloat16(planted):
    report, gpus = search(planted)
    taps = report.to_json()["fields"]["target_layer_ids"]
    assert (tuple(taps["value"]), taps["source"]) == (TRUTH.target_layer_ids, "measured")
    assert gpus.products["cuda:1"] > 0


def test_it_fails_without_the_transfers_of_the_embedding(planted):
    with pytest.raises(WrongDevice):
        search(planted, without_transfers_in="embed")
