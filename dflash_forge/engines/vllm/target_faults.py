"""vLLM's faults in pairing a drafter with its target: its taps, its head and its cache."""

from __future__ import annotations

from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.setup import Setup
from dflash_forge.engines.vllm.faults import FIRST

_LISTED_TARGETS = (
    *("llama", "qwen", "minicpm", "gpt_oss", "hunyuan_vl", "hunyuan_v1_dense", "afmoe"),
    *("nemotron_h", "deepseek_v2", "deepseek_v3", "kimi_k2", "minimax_m2", "gemma4", "laguna"),
)
_PAGES = "v1/core/kv_cache_utils.py"


def _cached_values(setup: Setup) -> tuple[int, int] | None:
    """Of one token in one attention layer on one GPU: the drafter's, and a hybrid target's."""
    target, value = setup.target, setup.effective.value
    if not target or not setup.target_is_recurrent:
        return None
    heads, width = target.num_key_value_heads, 2 * (target.head_dim or 0)
    if target.cache:
        heads, width = target.cache.kv_heads, target.cache.values_per_head
    own_heads, own_width = value("num_key_value_heads"), 2 * (value("head_dim") or 0)
    if not (heads and width and own_heads and own_width):
        return None
    gpus = setup.tensor_parallel
    return max(1, own_heads // gpus) * own_width, max(1, heads // gpus) * width


def _page_is_larger(setup: Setup) -> str:
    own, targets = _cached_values(setup) or (0, 0)
    return f"{own:,} values a token and GPU, against {targets:,}" if own > targets else ""


def _page_does_not_divide(setup: Setup) -> str:
    own, targets = _cached_values(setup) or (1, 1)
    return f"{own:,} values against {targets:,}" if own < targets and targets % own else ""


def _vocabulary_differs(setup: Setup) -> bool:
    stated, has_table = setup.spec.vocab_size, setup.anatomy and setup.anatomy.draft_vocab_size
    return bool(setup.target and stated not in (None, setup.target.vocab_size) and not has_table)


TARGET_FAULTS = (
    KnownFault(
        code="engine-target-unsupported",
        since=FIRST,
        fixed="0.22.0",
        effect="stops",
        does="taps only targets whose model_type is on a short list",
        source="config/speculative.py",
        holds=lambda s: s.target_type and not any(n in s.target_type for n in _LISTED_TARGETS),
    ),
    KnownFault(
        code="engine-kv-cache",
        since=FIRST,
        fixed="0.26.0",
        effect="stops",
        does="fails an assertion at start if the drafter's KV page is larger than a hybrid "
        "target's",
        source=_PAGES,
        holds=_page_is_larger,
        depends_on_launch=True,
        fix="Splitting over more GPUs can make the pages equal.",
    ),
    KnownFault(
        code="engine-kv-cache",
        since=FIRST,
        fixed="0.24.0",
        effect="stops",
        does="raises at start if the drafter's KV page does not divide a hybrid target's",
        source=_PAGES,
        holds=_page_does_not_divide,
        depends_on_launch=True,
    ),
    KnownFault(
        code="engine-target-head",
        since="0.24.0",
        fixed="0.25.0",
        effect="risks",
        does="leaves a drafter without a head in its V2 model runner if the target's vocabulary "
        "has another size",
        source="v1/worker/gpu/spec_decode/dflash/utils.py",
        holds=lambda s: _vocabulary_differs(s) and s.flag("VLLM_USE_V2_MODEL_RUNNER") != "0",
        fix="Or set VLLM_USE_V2_MODEL_RUNNER=0.",
    ),
)
