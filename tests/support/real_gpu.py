"""For tests that need a CUDA device."""

import pytest
import torch

REAL = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def exact_float32():
    """TF32 would blur a comparison with the CPU."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
