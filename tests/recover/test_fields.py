from types import SimpleNamespace

import pytest

from dflash_forge.commands.recover.fields import sourced_fields
from dflash_forge.commands.recover.search.candidate import Candidate
from dflash_forge.commands.recover.search.confirm import Confirmation, Evidence, Trial
from dflash_forge.commands.recover.search.margin import Margin
from tests.support.models import SPEC


@pytest.mark.parametrize(("nats", "source"), [(0.008, "assumed"), (0.05, "measured")])
def test_the_best_of_a_shortlist_is_measured_only_by_a_wide_margin(nats, source):
    best = Candidate(SPEC.replace(mask_token_id=7))
    margin = Margin(nats, 0.001, 90)
    trial = Trial(best.but(mask_token_id=8), ["mask_token_id"], margin, beaten=True, proven=True)
    confirmation = Confirmation({"mask_token_id": Evidence((trial,))}, (), complete=True)
    outcome = SimpleNamespace(best=best, found=best, block_ties=(), confirmation=confirmation)
    mask = sourced_fields({}, outcome)["mask_token_id"]
    assert (mask.value, mask.source, mask.alternatives) == (7, source, (8,))
