"""What an entry in the table of config fields holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, overload

from dflash_forge.config.values import Kind

if TYPE_CHECKING:
    from dflash_forge.config.model import ResolvedConfig

T = TypeVar("T")
Impact = Literal["breaks", "acceptance", "none"]
NESTED = "dflash_config"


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
    def __get__(self, config: ResolvedConfig, _: type) -> T: ...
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
