"""Empty stand-ins for the libraries that an engine imports but cannot have without a GPU."""

import importlib.abc
import importlib.machinery
import sys
import types

MISSING = (
    *("flashinfer", "IPython", "meteorjson", "openai_harmony", "sgl_kernel"),
    *("torchaudio", "torchcodec", "torchvision", "triton"),
)


class _Anything(type):
    """Serves as a base class, a decorator, a constant or a function."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return "cuda" if name == "backend" else _anything(name)  # as Triton's driver names it

    def __call__(cls, *arguments, **options):
        if len(arguments) == 1 and callable(arguments[0]) and not options:
            return arguments[0]
        return _anything(cls.__name__)

    def __get_pydantic_core_schema__(cls, *_):
        return {"type": "any"}

    def __add__(cls, other):
        return cls

    __mul__ = __floordiv__ = __sub__ = __add__

    def __iter__(cls):
        return iter(())

    def __getitem__(cls, key):
        return cls


def _anything(name):
    return _Anything(name, (), {})


class _StandIn(types.ModuleType):
    __version__ = "99.0.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _anything(name)


class _StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, *packages):
        self.packages = tuple(f"{name}." for name in packages)

    def find_spec(self, name, path=None, target=None):
        if f"{name}.".startswith(self.packages):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _StandIn(spec.name)

    def exec_module(self, module):
        pass


def install(*others):
    sys.modules["kernels"] = None  # old transformers cannot use today's, and no check needs it
    # An old transformers asks for an old tokenizers, but nothing is tokenized here.
    sys.modules["transformers.dependency_versions_check"] = _StandIn("dependency_versions_check")
    # These must find out first that the libraries are missing.
    import torch._dynamo  # noqa: F401
    import transformers.modeling_utils
    import transformers.processing_utils

    transformers.AutoImageProcessor = _anything("AutoImageProcessor")  # it needs torchvision
    sys.meta_path.append(_StandIns(*MISSING, *others))
