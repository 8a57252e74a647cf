"""The `vllm` program of the release on PYTHONPATH, made to run on a CPU with nothing compiled.

No file of the release is edited. Its argument and config parsing, loader, models, proposer,
rejection sampler, scheduler, API server and metrics run as they were published.
"""

import functools
import multiprocessing
import sys
from dataclasses import replace
from itertools import product
from types import SimpleNamespace
from unittest import mock

import numpy
import torch

from tests.oracles import stand_ins
from tests.oracles.install import HOME
from tests.real_vllm.kernels import STAND_INS, PackedLinearKernel

_COMPILED_LIBRARY = torch.library.Library("_C", "FRAGMENT")


def cpu_platform():
    """A platform plugin: the wheel is the one for CUDA, which would look for a GPU."""
    return "vllm.platforms.cpu.CpuPlatform"


def interpret_triton():
    """Triton's interpreter runs the kernels. Its checks and its set-up cost most of the time."""
    from triton.runtime import interpreter

    builder, patch, scope = (
        interpreter.interpreter_builder,
        interpreter._patch_lang,
        interpreter._LangPatchScope,
    )
    builder.options = replace(builder.options, sanitize_overflow=False)
    patch_once = functools.cache(patch)
    interpreter._patch_lang = lambda kernel: patch_once(kernel) and scope()
    # It raises on a row of NaN, where a GPU picks an index.
    numpy.nanargmax = lambda rows, **how: numpy.nan_to_num(rows, nan=-numpy.inf).argmax(**how)
    # It gives `vector & scalar` masks an integer type, which its own loads and stores refuse.
    load, store = interpreter._interpreter.load, interpreter._interpreter.store
    interpreter._interpreter = SimpleNamespace(
        **vars(interpreter._interpreter)
        | {
            "load": lambda at, mask, *rest: load(at, mask.astype(bool), *rest),
            "store": lambda at, values, mask: store(at, values, mask.astype(bool)),
        }
    )


def replace_compiled_kernels():
    from vllm import _custom_ops
    from vllm.model_executor.custom_op import CustomOp
    from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
        compressed_tensors_wNa16,
    )
    from vllm.v1.attention.backends import cpu_attn

    for kernel, wrappers in product(STAND_INS, (_custom_ops, cpu_attn.ops)):
        setattr(wrappers, kernel.__name__, kernel)
    compressed_tensors_wNa16.choose_mp_linear_kernel = lambda *_, **__: PackedLinearKernel
    cpu_attn.CPUAttentionBackend.supports_head_size = classmethod(lambda *_: True)
    # Every layer with a kernel has a torch version of vLLM's own.
    CustomOp.dispatch_forward = lambda layer, *_, **__: layer.forward_native
    _COMPILED_LIBRARY.define("silu_and_mul() -> ()")  # looked up, and never called
    _COMPILED_LIBRARY.define("init_cpu_memory_env(int[] nodes) -> ()")
    _COMPILED_LIBRARY.impl("init_cpu_memory_env", lambda _: None, "CompositeExplicitAutograd")


def follow_the_gpu_runner():
    """The V1 runner for CPUs leaves out parts of the GPU's, which is the one that users run."""
    from vllm import _custom_ops
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker import cpu_worker  # noqa: F401  it imports the runner

    if runner := sys.modules.get("vllm.v1.worker.cpu_model_runner"):
        runner.CPUModelRunner._postprocess_triton = lambda _: None
        del runner.CPUModelRunner.load_model
        CpuPlatform.get_current_memory_usage = classmethod(lambda *_: 0)
    topk_topp_sampler.HAS_TRITON = False  # that kernel asks for the GPU's size
    CPUAttentionBackend.supports_non_causal = classmethod(lambda _: True)
    if not hasattr(CPUAttentionBackendImpl, "do_kv_cache_update"):
        CPUAttentionBackendImpl.do_kv_cache_update = lambda _, layer, key, value, cache, slots: (
            _custom_ops.cpu_attn_reshape_and_cache(key, value, *_keys_and_values(cache), slots)
        )


def _keys_and_values(cache):
    """As the backend's own `forward` splits it; from 0.23, both lie in each block."""
    if cache.dim() == 5:
        return cache.unbind(0)
    return cache.view(*cache.shape[:2], 2 * cache.shape[2], -1).chunk(2, dim=2)


def save_states_without_cuda():
    """Their connector copies them on a CUDA stream, into pinned memory."""
    from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector

    def empty_like(tensor, **_):
        return torch.empty_like(tensor)

    ours = {"cuda": mock.MagicMock(), "empty_like": empty_like}
    example_hidden_states_connector.torch = SimpleNamespace(**vars(torch) | ours)


def keep_one_interpreter():
    """A new interpreter would lack the stand-ins, and import everything again."""
    from vllm.model_executor.models import registry
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.engine import utils

    def check_and_update_config(config, check=CpuPlatform.check_and_update_config):
        check(config)
        config.parallel_config.distributed_executor_backend = "uni"  # as for one GPU

    CpuPlatform.check_and_update_config = staticmethod(check_and_update_config)
    registry._run_in_subprocess = lambda function: function()
    utils.get_mp_context = lambda: multiprocessing.get_context("fork")


def main():
    # Appended, so that the project's own torch and numpy win.
    sys.path += [str(HOME / name) for name in ("vllm-server", "engines", "libraries")]
    stand_ins.install()
    interpret_triton()
    replace_compiled_kernels()
    follow_the_gpu_runner()
    if "--kv-transfer-config" in sys.argv:
        save_states_without_cuda()
    keep_one_interpreter()
    from vllm.entrypoints.cli.main import main as vllm

    vllm()


if __name__ == "__main__":
    main()
