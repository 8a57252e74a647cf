import pytest
import torch
from torch import nn

from dflash_forge.drafters.layers.cpu_products import FEW_ROWS, lay_out_for_blocks


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(), (0,), (1,), (7,), (2, 3), (2, 1, 4), (FEW_ROWS + 1,)])
def test_a_rearranged_model_computes_the_same(shape, bias):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 10), nn.Linear(10, 50, bias=bias))
    hidden = torch.randn(*shape, 6)
    expected = model(hidden)
    lay_out_for_blocks(model, head=model[1])
    torch.testing.assert_close(model(hidden), expected)
