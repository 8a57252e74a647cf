"""A target's config.json to its facts."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflash_forge.config.dialects import dialect_of
from dflash_forge.config.fields import NESTED
from dflash_forge.config.kinds import COUNT, IDS, NUMBER, TEXT, TEXTS, TOKEN_IDS, Kind
from dflash_forge.config.rope import read_rope
from dflash_forge.core.findings import ForgeError
from dflash_forge.targets.facts import CacheShape, TargetFacts, bundled_targets

DRAFTER_NAME = re.compile("draft|eagle|dflash|dspark", re.IGNORECASE)  # of a class, or of a repo
_CACHE_FOLDER = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/")

# Where multimodal wrappers keep their language model.
_TEXT_SECTIONS = (
    *("text_config", "llm_config", "language_config", "thinker_config"),
    *("vlm_config", "decoder"),
)
_DEPTH_KEYS = (
    *("num_hidden_layers", "num_layers", "n_layer", "n_layers"),
    *("decoder_layers", "num_decoder_layers", "layers"),
)
_MTP_KEYS = (
    "mtp_num_hidden_layers",
    "num_nextn_predict_layers",
    "num_mtp_modules",
    "num_mtp_layers",
)

_FULL = ("full_attention", "attention", "indexed_attention", "deepseek_sparse_attention")
_RECURRENT = ("linear_attention", "mamba")
_OTHER = ("sliding_attention", "chunked_attention", "moe", "mlp")
_LETTERS = {"*": "attention", "M": "mamba", "E": "moe", "-": "mlp"}  # Nemotron-H's
_USUAL_KERNEL = 4


@dataclass(frozen=True)
class _Section:
    """One object of a config, read by the first of several keys that it has."""

    values: dict[str, Any]
    file: str

    def find(self, kind: Kind, *keys: str) -> Any:
        given = (key for key in keys if self.values.get(key) is not None)
        return next((kind.read(self.values[key], key, self.file) for key in given), None)

    def require(self, *keys: str, otherwise: int | None = None) -> int:
        value: int | None = self.find(COUNT, *keys) or otherwise
        if value is None or not 0 < value < 2**31:
            raise ForgeError(
                "target-config-invalid",
                f"{self.file} gives no usable {keys[0]}, so it does not describe a language model.",
                "Pass the target's hub id, its folder or its whole config.json as the target.",
            )
        return value


def read_target_config(config: dict[str, Any], file: str, name: str, origin: str) -> TargetFacts:
    """`file` names the config in messages; `name` and `origin` are as in TargetFacts."""
    if NESTED in config or dialect_of(config) == "speculators":
        raise is_drafter(f"{file} is a drafter's config, not a target's.")
    text = _Section(_text_section(config), file)
    find, require = text.find, text.require
    bos, eos, pad = (
        token_ids(f"{role}_token_id", file, text.values, config) for role in ("bos", "eos", "pad")
    )
    rope = read_rope(text.values, file)
    mrope = rope.other.get("mrope_section")
    layer_types = find(TEXTS, "layer_types", "layers_block_type") or ()
    # Nemotron-H lists its layers, or spells them with a letter each, and need not count them.
    listed = len(layer_types or find(TEXT, "hybrid_override_pattern") or "")
    hidden = require("hidden_size", "n_embd", "d_model", "embed_dim", "emb_dim")
    depth = require(*_DEPTH_KEYS, otherwise=listed)
    dtypes = (each.get(key) for each in (config, text.values) for key in ("dtype", "torch_dtype"))
    differs_by_layer = isinstance(text.values.get("intermediate_size"), list)
    return TargetFacts(
        name=name,
        origin=origin,
        hidden_size=hidden,
        num_hidden_layers=depth,
        vocab_size=require("vocab_size", "padded_vocab_size"),
        model_type=find(TEXT, "model_type"),
        architectures=TEXTS.read(config.get("architectures") or [], "architectures", file),
        num_attention_heads=find(COUNT, "num_attention_heads", "n_head"),
        num_key_value_heads=find(COUNT, "num_key_value_heads"),
        head_dim=find(COUNT, "head_dim"),
        intermediate_size=None if differs_by_layer else find(COUNT, "intermediate_size"),
        rope_theta=rope.theta,
        rope_scaling=rope.scaling,
        partial_rotary_factor=rope.partial_rotary_factor,
        mrope_section=mrope and IDS.read(mrope, "mrope_section", file),
        rms_norm_eps=find(
            NUMBER, "rms_norm_eps", "norm_eps", "layernorm_epsilon", "layer_norm_epsilon"
        ),
        max_position_embeddings=find(COUNT, "max_position_embeddings", "n_positions"),
        final_logit_softcapping=find(NUMBER, "final_logit_softcapping"),
        output_multiplier=find(NUMBER, "output_multiplier"),
        layer_types=tuple(sorted(set(layer_types))),
        bos_token_id=bos[0] if bos else None,
        eos_token_ids=eos,
        pad_token_id=pad[0] if pad else None,
        dtype=next((each.removeprefix("torch.") for each in dtypes if isinstance(each, str)), None),
        cache=_cache_shape(text, hidden, depth),
        mtp_layers=_mtp_layers(config | text.values),
        remote_config="AutoConfig" in str(config.get("auto_map")),
    )


def is_drafter(message: str) -> ForgeError:
    fix = "Pass the large model that the drafter was trained for as the target."
    return ForgeError("target-is-drafter", message, fix)


def token_ids(key: str, file: str, *sections: dict[str, Any]) -> tuple[int, ...]:
    """Every id that any of the sections gives under this key."""
    ids: list[int] = []
    for section in sections:
        if section.get(key) is not None:
            value = TOKEN_IDS.read(section[key], key, file)
            ids += value if isinstance(value, tuple) else (value,)
    return tuple(dict.fromkeys(ids))


def config_digest(config: dict[str, Any]) -> str:
    """Identifies a config whatever its whitespace and key order."""
    from hashlib import sha256  # OpenSSL takes milliseconds to load, and a hub id needs none

    return sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()


def identify(file: Path, config: dict[str, Any]) -> str | None:
    """Sibling models share every fact, so only the whole config or a cache path names one."""
    if cached := _CACHE_FOLDER.search(file.absolute().as_posix()):
        return f"{cached[1]}/{cached[2]}"
    digest = config_digest(config)
    names = [target.facts.name for target in bundled_targets() if target.config_digest == digest]
    return names[0] if len(names) == 1 else None


def _text_section(config: dict[str, Any]) -> dict[str, Any]:
    for key in _TEXT_SECTIONS:
        if isinstance(config.get(key), dict):
            inner = _text_section(config[key])
            # A few wrappers keep the vocabulary beside the text model instead of inside it.
            return {"vocab_size": config.get("vocab_size"), **inner}
    return config


def _mtp_layers(section: dict[str, Any]) -> int | None:
    counts = map(section.get, _MTP_KEYS)
    return next((count for count in counts if type(count) is int and count >= 0), None)


def _cache_shape(text: _Section, hidden: int, depth: int) -> CacheShape | None:
    """None where the text model's config does not tell, or in words that are not known here."""
    with suppress(AttributeError, ForgeError, LookupError, TypeError):
        full, recurrent = _count_layers(text, depth)
        state, *convolution = _recurrent_layer(text) if recurrent else (0, 0, 0)
        attention, sliding = _attention(text, hidden), _sliding_layers(text, hidden)
        return CacheShape(full, *attention, recurrent * state, recurrent, *convolution, *sliding)
    return None


def _count_layers(section: _Section, depth: int) -> tuple[int, int]:
    """Those of full attention, and the recurrent ones."""
    text = section.values
    if kimi := text.get("linear_attn_config"):
        return len(kimi["full_attn_layers"]), len(kimi["kda_layers"])
    kinds = text.get("layer_types") or text.get("layers_block_type")
    kinds = kinds or [_LETTERS[letter] for letter in text.get("hybrid_override_pattern") or ""]
    if not kinds and text.get("full_attention_interval"):
        full = depth // section.require("full_attention_interval")
        return full, depth - full
    if not kinds:
        slides = text.get("sliding_window") and text.get("use_sliding_window", True)
        if slides or any(key.startswith(("mamba", "linear_", "attn_layer")) for key in text):
            raise LookupError("layer_types")
        return depth, 0
    if set(kinds).difference(_FULL, _RECURRENT, _OTHER) or text.get("num_kv_shared_layers"):
        raise LookupError("layer_types")
    return sum(kind in _FULL for kind in kinds), sum(kind in _RECURRENT for kind in kinds)


def _attention(text: _Section, hidden: int) -> tuple[int, int]:
    """The KV heads, and the keys and values of one token in each."""
    if text.values.get("kv_lora_rank"):
        return 1, text.require("kv_lora_rank") + text.find(COUNT, "qk_rope_head_dim")
    if text.values.get("per_layer_config"):
        raise LookupError("head_dim")
    heads = text.require("num_attention_heads")
    width = text.require("global_head_dim", "head_dim", otherwise=hidden // heads)
    kv_heads = text.require("num_global_key_value_heads", "num_key_value_heads", otherwise=heads)
    return kv_heads, width + text.require("v_head_dim", otherwise=width)


def _sliding_layers(text: _Section, hidden: int) -> tuple[int, ...]:
    """Their number, their window and their `_attention`. Empty if there are none."""
    count = (text.values.get("layer_types") or ()).count("sliding_attention")
    if not (count and (window := text.find(COUNT, "sliding_window"))):
        return ()
    local = {key: value for key, value in text.values.items() if "global_" not in key}
    return count, window, *_attention(_Section(local, text.file), hidden)


def _recurrent_layer(text: _Section) -> tuple[int, int, int]:
    """The bytes of its state, and the channels and the kernel of its convolution."""
    if kimi := text.values.get("linear_attn_config"):  # always float32
        layer = _Section(kimi, text.file)
        heads, width = layer.require("num_heads"), layer.require("head_dim")
        kernel = layer.require("short_conv_kernel_size", otherwise=_USUAL_KERNEL)
        return heads * width**2 * 4, 3 * heads * width, kernel
    keys = ("linear_num_value_heads", "linear_value_head_dim", "linear_key_head_dim")
    if "mamba_num_heads" in text.values:
        keys = ("mamba_num_heads", "mamba_head_dim", "ssm_state_size")
    heads, width, key_width = map(text.require, keys)
    key_heads = text.require("linear_num_key_heads", "n_groups", otherwise=heads)
    kernel = text.require("linear_conv_kernel_dim", "conv_kernel", otherwise=_USUAL_KERNEL)
    size = 4 if text.find(TEXT, "mamba_ssm_dtype", "mamba_ssm_cache_dtype") == "float32" else 2
    return heads * width * key_width * size, heads * width + 2 * key_heads * key_width, kernel
