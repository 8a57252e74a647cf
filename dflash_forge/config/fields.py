"""The one table of config fields. The dialects, the schema, diff, validate and --set read it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, Literal, Protocol, TypeVar, overload

from dflash_forge.config import kinds
from dflash_forge.config.kinds import COUNT, FLAG, ID, NUMBER, OBJECT, Kind

T = TypeVar("T")
Impact = Literal["breaks", "acceptance", "none"]
NESTED = "dflash_config"
FIXES_SHAPES = "it fixes the shapes of tensors"
_ROPE = "queries and keys are rotated differently than in training"
_LOGITS = "draft probabilities are scaled differently"


class _Resolved(Protocol):
    """A config with no gaps, whose fields are never None unless their type says so."""

    @property
    def missing(self) -> tuple[str, ...]: ...


@dataclass(eq=False)
class Field(Generic[T]):
    """As a class attribute, it reads its own value from a config."""

    kind: Kind
    fixed_by: Literal["shape", "target", "training", "saving"]
    why: str  # what another value does, for diff
    _: KW_ONLY
    name: str = ""
    impact: Impact | None = None  # by default "acceptance" for training, and otherwise "breaks"
    switch: bool = False  # a feature that a config need not mention; it then has the value `off`
    off: Any = None
    optional: bool = False  # None is a value like any other
    nested: bool = False  # the z-lab layout keeps it in dflash_config
    also_read: tuple[str, ...] = ()  # more dotted places in that layout
    also_written: tuple[str, ...] = ()
    in_layer_config: bool = False  # the speculators layout keeps it in transformer_layer_config
    gguf: str | None = None  # the key after "dflash."
    seen_in: str = ""  # the tensor that shows it

    def __post_init__(self) -> None:
        self.switch = self.switch or self.off is not None

    def __set_name__(self, _: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, config: _Resolved, _: type) -> T: ...
    @overload
    def __get__(self, config: object, _: type) -> T | None: ...
    def __get__(self, config: Any, _: type) -> Any:
        return self if config is None else config[self.name]

    @property
    def rating(self) -> Impact:
        return self.impact or ("acceptance" if self.fixed_by == "training" else "breaks")

    @property
    def read(self) -> tuple[str, ...]:
        """Dotted places in the z-lab layout, the winner first."""
        return tuple(dict.fromkeys((self.written[0], self.name, *self.also_read, *self.written)))

    @property
    def written(self) -> tuple[str, ...]:
        return (f"{NESTED}.{self.name}" if self.nested else self.name, *self.also_written)


@dataclass(frozen=True, kw_only=True)
class VariantKeys:
    """How configs name one kind of drafter, and the fields that only it has."""

    name: str
    fields: tuple[Field[Any], ...] = ()
    defaults: Mapping[str, Any] | None = None  # where its silence differs from a switch's `off`
    base: str | None = None  # the variant whose config it shares, apart from a name or a switch
    architecture: str | None = None  # the class name to write
    # More names for that very class. If given, the variant's other classes are vendors' own.
    other_architectures: tuple[str, ...] = ()
    architecture_part: str | None = None  # any class name that contains this is of this variant
    model_type: str = "qwen3"
    projector_type: str | None = None  # a dflash_config.projector_type that names it
    marked_by: str | None = None  # a field that names it where nothing else does
    head_size_key: str | None = None  # where this is 0, it has no tensors beyond DFlash's
    own_keys: tuple[str, ...] = ()  # the beginnings of its own keys that are not fields
    nests_causal: bool = False  # its loaders read causality from dflash_config.causal
    is_bidirectional: bool = False  # its class makes no layer causal, not even a sliding one
    anchor_keys: tuple[str, ...] = ()  # where its loaders look for sample_from_anchor, if they do
    other_anchor_key: str | None = None  # a trainer's name for it, which is read and not written
    anchor_adds_draft: bool = True  # if not, the last slot is idle where the anchor's drafts
    speculators_architecture: str | None = None  # where that layout has another class name
    speculators_class: str | None = None
    speculators_non_causal: bool = False  # the default of sliding_window_non_causal

    @property
    def family(self) -> str:
        return self.base or self.name

    def is_vendors(self, config: Mapping[str, Any]) -> bool:
        """Whether a config of this variant names a class that is not the one known here."""
        listed = config.get("architectures")
        names = [str(name) for name in listed] if isinstance(listed, list) else []
        own = [name for name in names if (self.architecture_part or "") in name]
        is_known = {self.architecture, *self.other_architectures}.issuperset(own)
        is_plain = is_known and config.get("model_type") in (None, self.model_type)
        return bool(self.other_architectures and own and not is_plain)


def _size(seen_in: str, gguf: str, kind: Kind = COUNT) -> Field[int]:
    return Field(kind, "shape", FIXES_SHAPES, in_layer_config=True, gguf=gguf, seen_in=seen_in)


def _token_id(kind: Kind = ID) -> Field[Any]:
    why = "the target starts and stops the text, not the drafter"
    return Field(kind, "saving", why, impact="none", optional=True, in_layer_config=True)


# fmt: off
class CommonFields:
    """The fields of every variant. A variant's own are in its folder."""

    hidden_size = _size("length of hidden_norm", "embedding_length")
    num_hidden_layers = _size("count of layers", "block_count", kinds.DEPTH)
    num_attention_heads = _size("q_proj rows / head_dim", "attention.head_count")
    num_key_value_heads = _size("k_proj rows / head_dim", "attention.head_count_kv")
    head_dim = _size("length of q_norm", "attention.key_length")
    intermediate_size = _size("gate_proj rows", "feed_forward_length")
    attention_bias = Field[bool](
        FLAG, "shape", "it decides whether the projections have bias tensors",
        off=False, in_layer_config=True, seen_in="whether projections have biases")
    attention_sink_bias = Field[bool](
        FLAG, "shape", "it decides whether attention has sink tensors",
        off=False, nested=True, also_read=("add_swa_attention_sink_bias",))
    has_own_lm_head = Field[bool](
        FLAG, "shape", "drafts come from the drafter's own head, and not the target's",
        impact="acceptance", off=False, seen_in="lm_head is in the file")
    draft_vocab_size = Field[int | None](
        COUNT, "shape", FIXES_SHAPES, switch=True, seen_in="length of d2t")

    vocab_size = Field[int](
        COUNT, "target", "it must be the target's vocabulary",
        in_layer_config=True, seen_in="rows of its own token tables")
    num_target_layers = Field[int](
        COUNT, "target", "it is for a target of another depth, and so most likely are the taps",
        impact="acceptance", also_read=(f"{NESTED}.num_target_layers",))
    target_hidden_size = Field[int | None](COUNT, "target", FIXES_SHAPES, switch=True)

    # A tap is the zero-based layer whose output is read, in every dialect.
    target_layer_ids = Field[tuple[int, ...]](
        kinds.IDS, "training", "fc is fed other layers of the target", nested=True)
    mask_token_id = Field[int](
        ID, "training", "masked positions get another embedding", nested=True)
    block_size = Field[int](
        COUNT, "training", "another number of tokens is drafted at once",
        nested=True, also_written=("block_size",), gguf="block_size")
    rope_theta = Field[float](
        kinds.THETA, "training", _ROPE,
        also_read=("rope_parameters.rope_theta",), in_layer_config=True, gguf="rope.freq_base")
    # `rope_type` and its parameters; None is plain RoPE.
    rope_scaling = Field[dict[str, Any] | None](
        OBJECT, "training", _ROPE, switch=True, in_layer_config=True)
    partial_rotary_factor = Field[float](
        kinds.FRACTION, "training", _ROPE, off=1.0, in_layer_config=True)
    # vLLM reads only the second spelling, llama.cpp only the first.
    rope_is_neox_style = Field[bool](
        FLAG, "training", _ROPE, off=True, also_written=("is_neox_style",))
    max_position_embeddings = Field[int](
        COUNT, "training", "it bounds the context length and changes no draft",
        impact="none", in_layer_config=True, gguf="context_length")
    rms_norm_eps = Field[float](
        kinds.EPSILON, "training", "every norm gives a slightly different output",
        in_layer_config=True, gguf="attention.layer_norm_rms_epsilon")
    hidden_act = Field[str](
        kinds.ACTIVATION, "training", "the MLP computes another function",
        off="silu", in_layer_config=True, gguf="hidden_activation")
    layer_types = Field[tuple[str, ...]](
        kinds.TEXTS, "training", "a sliding layer sees less context and is causal by default",
        in_layer_config=True)
    sliding_window = Field[int | None](
        COUNT, "training", "sliding layers see another length of context",
        optional=True, also_read=(f"{NESTED}.swa_window_size",), in_layer_config=True,
        gguf="attention.sliding_window")
    # None: sliding layers are causal, and full layers are not.
    is_causal = Field[bool | None](
        FLAG, "training", "it decides whether a position sees later ones in its block",
        optional=True, also_read=(f"{NESTED}.causal",), gguf="attention.causal")
    sample_from_anchor = Field[bool](
        FLAG, "training", "every draft is shifted by one position",
        off=False, nested=True, gguf="sample_from_anchor")
    input_embedding_scale = Field[float](
        NUMBER, "training", "the drafter's input has another scale",
        off=1.0, nested=True, gguf="embedding_scale")
    output_multiplier = Field[float](
        NUMBER, "training", _LOGITS, off=1.0, nested=True, gguf="logit_scale")
    final_logit_softcapping = Field[float | None](
        NUMBER, "training", _LOGITS, switch=True, nested=True, gguf="final_logit_softcapping")
    attention_value_scale = Field[float](
        NUMBER, "training", "attention outputs have another scale",
        off=1.0, nested=True, gguf="attention.value_scale")

    bos_token_id = _token_id()
    eos_token_id = _token_id(kinds.TOKEN_IDS)
    pad_token_id = _token_id()
    dtype = Field[str | None](
        kinds.DTYPE, "saving", "weights are cast on loading",
        impact="none", optional=True, also_read=("torch_dtype",),
        seen_in="type of the stored weights")
    quantization_config = Field[dict[str, Any] | None](
        OBJECT, "saving", "it decides how the weights are stored", optional=True)
# fmt: on
