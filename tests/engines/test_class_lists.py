"""The script that extracts an engine's classes, on source trees made for the test."""

import json

import pytest

from dflash_forge.engines.engine import all_engines
from scripts.upkeep.classes import read_llama_cpp, read_sglang, read_vllm, record
from tests.support.source_trees import tree


def test_vllm_classes_are_followed_through_imports_and_packages(tmp_path):
    models = "vllm/model_executor/models"
    root = tree(tmp_path, {
        f"{models}/registry.py": (
            "_TEXT_GENERATION_MODELS = {'A': ('a', 'A'), 'B': ('a', 'B')}\n"
            "_MULTIMODAL_MODELS = {'C': ('vllm.models.c', 'C')}\n"
            "_TRANSFORMERS_SUPPORTED_MODELS = {}\n"
            "_SPECULATIVE_DECODING_MODELS = {'D': ('a', 'DFlashD'), 'E': ('a', 'B')}\n"
        ),
        f"{models}/interfaces.py": "class Taps:\n    supports_eagle3: bool = True\n",
        f"{models}/a.py": (
            "from .interfaces import Taps as T\nclass A(T): ...\nclass B: ...\nclass DFlashD: ...\n"
        ),
        "vllm/models/c/__init__.py": "if rocm:\n from .amd import C\nelse:\n from .nvidia import C",
        "vllm/models/c/amd.py": "class C: ...\n",
        "vllm/models/c/nvidia.py": "from vllm.model_executor.models.a import A\nclass C(A): ...\n",
    })  # fmt: skip
    assert read_vllm(root) == {"targets": {"A": "H", "B": "o", "C": "H"}, "drafters": {"D": "o"}}


def test_sglang_classes_are_those_of_entry_class(tmp_path):
    source = (
        "class Inner:\n    def set_dflash_layers_to_capture(self): ...\n"
        "class A(Inner): ...\nclass B: ...\nclass DFlashC: ...\nEntryClass = [A, B, DFlashC]\n"
    )
    root = tree(tmp_path, {"sglang/srt/models/a.py": source})
    assert read_sglang(root) == {"targets": {"A": "H", "B": "o"}, "drafters": {"DFlashC": "o"}}


WORKING = """
class DecoderLayer:
    def forward(self, **given): self.prepare(given["captured_last_layer_outputs"])
class Model:
    def set_dflash_layers_to_capture(self, ids): ...
    def forward(self): return self.stack()
    def stack(self): self.layer(captured_last_layer_outputs=aux_states)
class Base:
    def __init__(self, config, inner=Model): self.model = inner(config)
    def set_dflash_layers_to_capture(self, ids): self.model.set_dflash_layers_to_capture(ids)
    def forward(self): self.logits_processor(*self.model(), aux_states)
"""
HANDS_UP = "class Heir(Base):\n def __init__(self, config): super().__init__(config, inner=Own)\n"
OWN_STACK = """
class OwnDecoderLayer(DecoderLayer):
    def forward(self, **given): {}
class Own(Model):
    def __init__(self): self.layer = OwnDecoderLayer()
"""
HEIRS = {
    "adds nothing": ("class Heir(Base): ...", "H"),
    "only for DSpark": ("class Heir:\n def set_dspark_layers_to_capture(self): ...", "S"),
    "drops the states": ("class Heir(Base):\n def forward(self): self.logits_processor(x)", "o"),
    "forwards to its base": ("class Heir(Base):\n def forward(self): super().forward()", "H"),
    "a model that collects": (HANDS_UP + "class Own(Model): ...", "H"),
    "a model that does not": (HANDS_UP + "class Own(Model):\n def forward(self): self.norm()", "o"),
    "a model that calls its base": (
        HANDS_UP + "class Own(Model):\n def forward(self): Model.forward(self)",
        "H",
    ),
    "a model without the method": (HANDS_UP + "class Own:\n def forward(self): aux_states", "o"),
    "a model from a method": (
        "class Own(Model):\n def forward(self): ...\n"
        "class Heir(Base):\n def __init__(self): self.model = self.build()\n"
        " def build(self): return Own()",
        "o",
    ),
    "a model picked at run time": (
        "class Heir(Base):\n def __init__(self, config): self.model = pick(config)",
        "H",
    ),
    "layers that ignore the list": (HANDS_UP + OWN_STACK.format("self.mix()"), "o"),
    "layers that pass it on": (HANDS_UP + OWN_STACK.format("super().forward(**given)"), "H"),
}


@pytest.mark.parametrize("name", HEIRS)
def test_an_inherited_capture_counts_only_if_the_code_behind_it_is_there(tmp_path, name):
    source, mark = HEIRS[name]
    imports = "from .base import Base, DecoderLayer, Model"
    files = {"base.py": WORKING, "heir.py": f"{imports}\n{source}\nEntryClass = Heir"}
    tree(tmp_path / "sglang/srt/models", files)
    assert read_sglang(tmp_path)["targets"] == {"Heir": mark}


def test_llama_cpp_drafters_are_the_classes_that_become_dflash(tmp_path):
    root = tree(tmp_path, {
        "src/models/models.h": "",
        "src/models/a.cpp": "llama_model_a::build_arch_graph() { t_layer_inp[il] = cur; }",
        "src/llama-model.cpp": "case LLM_ARCH_A: return new llama_model_a",
        "src/llama-arch.cpp": '{ LLM_ARCH_A, "a" }',
        "gguf-py/gguf/constants.py": '{MODEL_ARCH.A: "a", MODEL_ARCH.DFLASH: "dflash"}',
        "conversion/a.py": (
            "@Base.register('Target')\nclass A:\n model_arch = gguf.MODEL_ARCH.A\n"
            "@Base.register('Draft')\nclass B(A):\n model_arch = gguf.MODEL_ARCH.DFLASH\n"
            "@Base.register('Assistant')\nclass C(B): ...\n"
        ),
    })  # fmt: skip
    assert read_llama_cpp(root) == {
        "targets": {"a": "H", "Target": "H"},
        "drafters": {"Draft": "o", "Assistant": "o"},
    }


def test_releases_may_be_added_in_any_order(tmp_path):
    path = tmp_path / "classes.json"
    record(path, "0.10.0", {"targets": {"A": "H", "B": "o"}})
    record(path, "0.9.0", {"targets": {"A": "o"}})
    written = json.loads(path.read_text())
    assert written["releases"] == ["0.9.0", "0.10.0"]
    assert written["targets"] == {"A": "oH", "B": ".o"}
    news = record(path, "0.11.0", {"targets": {"A": "H", "C": "H"}})
    assert news == ["B: present -> absent", "C: absent -> tappable"]


@pytest.mark.parametrize("engine", [e for e in all_engines() if e.classes], ids=lambda e: e.name)
def test_every_release_can_tap_a_plain_qwen3(engine):
    assert set(engine.classes.target_marks(("Unheard", "Qwen3ForCausalLM")).values()) == {"H"}
