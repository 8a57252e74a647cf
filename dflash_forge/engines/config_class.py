# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.engines.hf_config import DEFAULT_THETA as DEFAULT_THETA
from dflash_forge.engines.hf_config import QWEN3_DEFAULTS as QWEN3_DEFAULTS
from dflash_forge.engines.hf_config import TYPED_KEYS as TYPED_KEYS
from dflash_forge.engines.hf_config import load_by_model_type as load_by_model_type
from dflash_forge.engines.hf_config import load_qwen3 as load_qwen3
