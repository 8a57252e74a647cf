"""The script that extracts an engine's classes, on source trees made for the test."""

import json

import pytest

from dflash_forge.engines.engine import all_engines
from scripts.add_engine_release import read_sglang, read_vllm, record


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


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
        "vllm/models/c/__init__.py": "if True:\n    from .gpu import C\n",
        "vllm/models/c/gpu.py": "from vllm.model_executor.models.a import A\nclass C(A): ...\n",
    })  # fmt: skip
    assert read_vllm(root) == {"targets": {"A": "H", "B": "o", "C": "H"}, "drafters": {"D": "o"}}


def test_sglang_classes_are_those_of_entry_class(tmp_path):
    source = (
        "class Inner:\n    def set_dflash_layers_to_capture(self): ...\n"
        "class A(Inner): ...\nclass B: ...\nclass DFlashC: ...\nEntryClass = [A, B, DFlashC]\n"
    )
    root = tree(tmp_path, {"sglang/srt/models/a.py": source})
    assert read_sglang(root) == {"targets": {"A": "H", "B": "o"}, "drafters": {"DFlashC": "o"}}


def test_releases_may_be_added_in_any_order(tmp_path):
    path = tmp_path / "classes.json"
    record(path, "0.10.0", {"targets": {"A": "H", "B": "o"}})
    record(path, "0.9.0", {"targets": {"A": "o"}})
    written = json.loads(path.read_text())
    assert written["releases"] == ["0.9.0", "0.10.0"]
    assert written["targets"] == {"A": "oH", "B": ".o"}


@pytest.mark.parametrize("engine", [e for e in all_engines() if e.classes], ids=lambda e: e.name)
def test_every_release_can_tap_a_plain_qwen3(engine):
    assert set(engine.classes.target_marks(("Unheard", "Qwen3ForCausalLM")).values()) == {"H"}
