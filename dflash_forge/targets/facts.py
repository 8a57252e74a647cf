"""The few facts about a target model that a drafter depends on.

Those of well-known targets are bundled, so that their hub ids work offline.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from dflash_forge.core import hub
from dflash_forge.core.files import bundled_records
from dflash_forge.core.findings import Finding

NORMED = -1  # as a layer: the last layer's output after the final norm
UNNAMED = "<target>"  # a loaded model that has no files

# Of a quantized output head. packed: integers under another name than `weight`.
# scaled: a `weight` with scales beside it.
HeadForm = Literal["packed", "scaled"]

_QUANTIZED = re.compile(
    r"[-_.](awq|gptq|gguf|mlx|bnb|ud|quantized|bf16|f16|(nv|mx)?fp\d+|int\d|\d-?bit|w\da\d+|i?q\d)"
    r"([-_.].*)?$"
)

# Models round their tables up to a multiple of 64 to 1,024 rows.
MOST_PADDING = 1024


@dataclass(frozen=True)
class CacheShape:
    full_layers: int  # those whose cache grows with the whole context
    kv_heads: int  # 1 for latent attention
    values_per_head: int  # keys and values of one token in one such layer
    recurrent_state_bytes: int  # of all recurrent layers, for one request
    recurrent_layers: int = 0
    convolution_channels: int = 0  # in each of those
    convolution_kernel: int = 0
    sliding_layers: int = 0
    sliding_window: int = 0
    sliding_kv_heads: int = 0
    sliding_values_per_head: int = 0


@dataclass(frozen=True)
class Adapter:
    base: str  # what `load_target` takes
    alpha: float = 8
    alpha_by_module: dict[str, float] = field(default_factory=dict)  # by a pattern for its end
    rank_stabilized: bool = False
    transposed: bool = False  # GPT-2 stores its matrices [in, out]
    obstacle: str | None = None  # why it cannot be added to its base, if it cannot

    def scale(self, module: str, rank: int) -> float:
        patterns = self.alpha_by_module.items()
        alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        return float(next(alphas, self.alpha) / (rank**0.5 if self.rank_stabilized else rank))


@dataclass(frozen=True)
class TokenFacts:
    """What the tokenizer files say. Every id below `length` that is not added is ordinary."""

    length: int  # one past the highest id in any tokenizer file
    added: dict[int, str] = field(default_factory=dict)
    plain: frozenset[int] = frozenset()  # added tokens that are flagged as not special
    roles: dict[str, int] = field(default_factory=dict)  # bos, eos, pad, unk, mask
    in_template: frozenset[int] = frozenset()  # added tokens that the chat template writes


@dataclass(frozen=True)
class TargetFacts:
    """`None` means that the target's config does not say."""

    name: str  # hub id or absolute path: what `load_target` takes to find it again
    origin: str  # "local", "hub", "hub cache", "bundled" or "loaded"
    hidden_size: int
    num_hidden_layers: int
    vocab_size: int
    model_type: str | None = None  # of the text model
    architectures: tuple[str, ...] = ()
    num_attention_heads: int | None = None
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    intermediate_size: int | None = None
    rope_theta: float | None = None  # of the full-attention layers, where types differ
    rope_scaling: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    mrope_section: tuple[int, ...] | None = None
    rms_norm_eps: float | None = None
    max_position_embeddings: int | None = None
    final_logit_softcapping: float | None = None
    output_multiplier: float | None = None
    layer_types: tuple[str, ...] = ()  # the distinct types
    bos_token_id: int | None = None
    eos_token_ids: tuple[int, ...] = ()
    pad_token_id: int | None = None
    tokens: TokenFacts | None = None
    hub_id: str | None = None  # which published model this is, if that is certain
    findings: tuple[Finding, ...] = ()
    dtype: str | None = None  # "bfloat16", "float16" or "float32"
    quant_method: str | None = None  # as in quantization_config; "gguf" for GGUF's block types
    quantization: str | None = None  # the same for people: "AWQ 4-bit"
    quantized_head: HeadForm | None = None
    remote_config: bool = False  # its config class is the repo's own code
    remote_tokenizer: bool = False
    cache: CacheShape | None = None
    mtp_layers: int | None = None  # of a multi-token prediction head
    is_gguf: bool = False
    adapter: Adapter | None = None  # `name` is then the adapter, and the other facts its base's
    base_model: str | None = None  # what an adapter or a GGUF file says it was made from
    # What the caller has loaded. These count, and never the files that `name` leads to.
    model: Any = field(default=None, repr=False)
    tokenizer: Any = field(default=None, repr=False)
    folder: Path | None = None  # where that model's tokenizer may lie

    @property
    def sources(self) -> tuple[str, ...]:
        """Where its weights are read from, the base last."""
        if self.model is not None:
            return ()
        return (self.name, self.adapter.base) if self.adapter else (self.name,)


def public_name(target: TargetFacts) -> str | None:
    """The hub id of a local copy, where that is certain."""
    if target.name == UNNAMED:
        return None
    is_copy = target.origin in ("local", "loaded") and target.adapter is None
    return target.hub_id if is_copy and target.hub_id else target.name


def hub_name(target: TargetFacts) -> str | None:
    """The name that other machines know it by, without a revision. Of an adapter, its base's."""
    name = target.adapter.base if target.adapter else public_name(target)
    place = name and hub.locate(name)
    return place.id if isinstance(place, hub.Repo) else None


def scales_embeddings(target: TargetFacts) -> bool:
    names = (target.model_type or "", *target.architectures)
    return any(name.lower().startswith("gemma") for name in names)


def goes_by(target: TargetFacts, name: str) -> bool:
    """A folder or a quantized model counts as a copy of the model that it is named after."""
    own = filter(None, (target.name, target.hub_id, target.base_model))
    return model_name(name) in map(model_name, own)


def model_name(name: str) -> str:
    """Without its owner, its folder, its revision or its quantization."""
    last = Path(name.removesuffix("/config.json")).name
    return _QUANTIZED.sub("", re.sub(r"^.*--|@.*$", "", last).lower())


def lacks_only_padding(vocab_size: int, target: TargetFacts) -> bool:
    """Whether a smaller vocabulary has every token of the target. Judged by size if need be."""
    if target.tokens:
        return target.tokens.length <= vocab_size < target.vocab_size
    return is_padded_size(target.vocab_size, vocab_size)


def is_padded_size(rows: int, unpadded: int) -> bool:
    return 0 < rows - unpadded <= min(MOST_PADDING, rows // 100)


def layers_for(taps: Iterable[int], depth: int, *, raw_last: bool = False) -> tuple[int, ...]:
    """What to read for a config's taps. transformers gives trainers the last layer normed."""
    return tuple(NORMED if tap == depth - 1 and not raw_last else tap for tap in taps)


@dataclass(frozen=True)
class BundledTarget:
    facts: TargetFacts
    config_digest: str | None  # of the whole published config, where one was seen
    caveat: str | None


@cache
def bundled_targets() -> tuple[BundledTarget, ...]:
    tokenizers = {record["name"]: _tokens(record) for record in bundled_records("tokenizers")}
    targets = []
    for record in bundled_records("targets"):
        lists = {key: tuple(value) for key, value in record["facts"].items() if type(value) is list}
        facts = TargetFacts(
            name=record["name"],
            origin="bundled",
            hub_id=record["name"],
            tokens=tokenizers.get(record.get("tokenizer")),
            cache=CacheShape(**record["cache"]) if "cache" in record else None,
            **record["facts"] | lists,
        )
        targets.append(BundledTarget(facts, record.get("config_digest"), record.get("caveat")))
    return tuple(targets)


def bundled_target(hub_id: str | None) -> BundledTarget | None:
    wanted = (hub_id or "").lower()
    return next((t for t in bundled_targets() if t.facts.name.lower() == wanted), None)


def fitting_targets(hidden_size: int, vocab_size: int | None = None) -> list[str]:
    """The bundled targets that a drafter of this width could belong to."""
    return [
        facts.name
        for facts in (target.facts for target in bundled_targets())
        if facts.hidden_size == hidden_size and vocab_size in (None, facts.vocab_size)
    ]


def _tokens(record: dict[str, Any]) -> TokenFacts:
    """A record lists the added tokens in order, from its first added id."""
    added = dict(enumerate(record["added"], record["first_added_id"]))
    return TokenFacts(length=max(added) + 1, added=added)
