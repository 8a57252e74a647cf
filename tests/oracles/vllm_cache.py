"""The cache that vLLM reserves for one request, by its own planner, for models without weights.

    python -m tests.oracles.vllm_cache < requests.json

A request is {"arguments": [...], "contexts": [...]}. The last line printed is a JSON list that
gives each request's bytes at each context. Both models are built by vLLM's own classes.
"""

import json
import sys
from types import SimpleNamespace
from unittest import mock

from tests.oracles.in_release import ONE_GPU, Vllm
from tests.oracles.install import HOME

BACKENDS = "vllm.v1.attention.backends"


def _backend(cls, selected, attn_selector_config, **_):
    """Triton's take blocks of any multiple of 16 tokens, as FlashAttention does."""
    if attn_selector_config.use_mla:
        return f"{BACKENDS}.mla.triton_mla.TritonMLABackend"
    return f"{BACKENDS}.triton_attn.TritonAttentionBackend"


def _configured(engine, arguments):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    given = AsyncEngineArgs.from_cli_args(engine.parser.parse_args(["--model", *arguments[2:]]))
    return given.create_engine_config(UsageContext.OPENAI_API_SERVER)


def _group(size):
    processes = SimpleNamespace(rank=lambda: 0, size=lambda: size)
    return SimpleNamespace(**vars(ONE_GPU) | {"world_size": size, "device_group": processes})


def _build_layers(config):
    import torch
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    config.device_config.device, config.quant_config = torch.device("meta"), None
    layers = config.compilation_config.static_forward_context
    with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
        initialize_model(config)
        if speculation := config.speculative_config:
            targets = set(layers)
            initialize_model(config, model_config=speculation.draft_model_config)
            for name in layers.keys() - targets:
                layers[name].is_draft_layer = True


def reserved(config, contexts):
    """In the order of EngineCore._initialize_kv_caches."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends import utils
    from vllm.v1.core import kv_cache_planning as planning
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

    one, gpus = _group(1), _group(config.parallel_config.tensor_parallel_size)
    groups = dict.fromkeys(("_PP", "_DP", "_PCP", "_DCP"), one) | {"_TP": gpus, "_EP": gpus}
    with mock.patch.multiple(parallel_state, **groups), set_current_vllm_config(config):
        _build_layers(config)
        # A request that decodes, and so holds no chunk of a prompt in its sliding layers.
        config.scheduler_config.max_num_batched_tokens = 1
        current_platform.update_block_size_for_backend(config)
        layers = get_kv_cache_layer_configs(config)
        backends = current_platform._find_non_ssm_backends(config)
        layouts = [each.name for each in utils.get_supported_kv_cache_layouts(backends)]
        utils.resolve_kv_cache_layout(config, [layouts], layers.values())
        groups = planning.get_global_kv_cache_groups(config, [layers])
        builder = planning.get_kv_cache_config_builder(config)
        for config.model_config.max_model_len in contexts:
            yield planning._max_memory_usage_bytes_from_groups(builder, config, groups)


def main():
    # Appended, so that the project's own torch and numpy win.
    sys.path += [str(HOME / "engines"), str(HOME / "libraries")]
    engine = Vllm()
    from vllm.platforms import current_platform

    platform = type(current_platform)
    platform.get_attn_backend_cls = classmethod(_backend)
    platform.support_hybrid_kv_cache = classmethod(lambda _: True)
    platform.current_device = classmethod(lambda _: "meta")
    platform.num_compute_units = classmethod(lambda *_: 132)
    platform.get_mla_prefill_backend_cls = classmethod(lambda *_: mock.MagicMock())
    results = [
        list(reserved(_configured(engine, each["arguments"]), each["contexts"]))
        for each in json.load(sys.stdin)
    ]
    print(json.dumps(results))


if __name__ == "__main__":
    main()
