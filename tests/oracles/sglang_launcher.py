"""`python -m sglang.launch_server`, made to run on a CPU with nothing compiled.

SGLang allows DFlash only on accelerators, so that check is lifted. Its loader, models, DFlash
worker, Triton kernels, scheduler and API server then run as they were published.
"""

import multiprocessing
import runpy
import sys
from unittest import mock

import torch

from tests.oracles import stand_ins
from tests.oracles.install import HOME
from tests.real_vllm.launcher import interpret_triton


def main():
    # Appended, so that the project's own torch and numpy win.
    sys.path += [str(HOME / name) for name in ("vllm-server", "engines", "libraries")]
    import orjson

    stand_ins.install("vllm", "soundfile")
    sys.modules["meteorjson"] = orjson
    sys.modules["sglang.srt.multimodal.exact_gpu_image_preprocess"] = mock.Mock()
    interpret_triton()
    torch.Tensor.record_stream = lambda *_: None
    multiprocessing.set_start_method("fork")  # a new interpreter would lack the stand-ins
    multiprocessing.set_start_method = mock.Mock()
    from sglang.kernels.ops.speculative import cache_locs
    from sglang.srt.arg_groups import speculative_hook
    from sglang.srt.mem_cache import allocation

    # Their Triton kernels, in place of compiled ones for CPUs.
    cache_locs._is_cuda, allocation._is_cpu = True, False
    speculative_hook.current_platform = mock.Mock()
    _, _, module, *sys.argv[1:] = sys.argv
    runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    main()
