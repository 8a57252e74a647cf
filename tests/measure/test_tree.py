from itertools import product

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_forge.measure.replay import true_path_ranks


@settings(max_examples=60)
@given(st.integers(0, 999), st.integers(1, 40), st.lists(st.integers(0, 3), max_size=4))
def test_ranks_are_those_among_all_prefixes(seed, budget, text):
    logits = torch.randn(3, 4, generator=torch.Generator().manual_seed(seed)).double()
    table = (2 * logits).log_softmax(-1)
    prefixes = [each for depth in (1, 2, 3) for each in product(range(4), repeat=depth)]
    prefixes.sort(
        key=lambda each: -sum(float(table[slot, token]) for slot, token in enumerate(each))
    )
    places = [prefixes.index(tuple(text[:depth])) for depth in range(1, min(len(text), 3) + 1)]
    scores, choices = table.sort(descending=True)
    expected = [place for place in places if place < budget]
    assert true_path_ranks(scores.tolist(), choices.tolist(), text, budget) == expected
