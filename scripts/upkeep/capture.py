"""Whether a target that takes the request for hidden states can also meet it.

A class may inherit the method that takes the request, and lack the code behind it. Only what the
source plainly shows counts against a class: one whose parts cannot be followed is trusted.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from scripts.upkeep.python_source import Class, statements

_STATES = re.compile(r"aux|layers?_to_capture")
_REQUEST = re.compile(r"_?set_\w*(aux_hidden_state_layers|layers_to_capture)")
_LAYERS_LIST = "captured_last_layer_outputs"  # the keyword under which SGLang's layers get it


def why_not_captured(target: Class, request: str) -> str | None:
    """`request` is the method that the engine calls on it."""
    return next(_flaws(_nested(target), request), None)


def _nested(model: Class) -> list[Class]:
    """A model, the one that it wraps, and so on. Empty if one of them is picked at run time."""
    match model.held("language_model") or model.held("model"):
        case []:
            return [model]
        case [Class() as inner] if inner != model and (rest := _nested(inner)):
            return [model, *rest]
    return []


def _flaws(models: list[Class], request: str) -> Iterator[str]:
    if len(models) < 2:
        return
    for at, model in enumerate(models[:-1]):
        for name in _passed_on(model, request):
            if not any(inner.has(name) for inner in models[at + 1 :]):
                yield f"no model inside {model.name} has {name}"
        if "self.logits_processor(" in (code := _forward(model)) and not _STATES.search(code):
            yield f"{model.name}.forward drops the states"
    decoder = models[-1]
    code = _forward(decoder)
    if code and not _STATES.search(code):
        yield f"{decoder.name}.forward collects no states"
    if f"{_LAYERS_LIST}=" in code and not re.search(r"states\.(append|capture)\b", code):
        layers = _layers_beside(decoder)
        if layers and not any(_LAYERS_LIST in _forward(layer) for layer in layers):
            yield f"the layers of {decoder.name} ignore the list that they are to fill"


def _passed_on(model: Class, request: str) -> set[str]:
    """The methods that a request calls on another model, without first looking for them."""
    nodes = [node for _, member in model.code_run_by(request) for node in ast.walk(member)]
    called = {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute)
        and _REQUEST.fullmatch(node.attr)
        and ast.unparse(node.value) not in ("self", "super()")
    }
    return called - {node.value for node in nodes if isinstance(node, ast.Constant)}


def _forward(model: Class) -> str:
    return "\n".join(ast.unparse(member) for _, member in model.code_run_by("forward"))


def _layers_beside(decoder: Class) -> list[Class]:
    """The decoder layers in the file that builds this model's stack."""
    home, _ = next(decoder.members("__init__"), (decoder, None))
    return [
        Class(home.root, home.module, node)
        for node in statements(home.root, home.module)
        if isinstance(node, ast.ClassDef) and node.name.endswith("DecoderLayer")
    ]
