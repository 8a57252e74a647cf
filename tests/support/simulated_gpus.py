"""CUDA devices without a GPU: tensors stay in host memory, and each storage names its device.

An operation across two devices raises, with the exceptions that CUDA makes. Kernels, memory use
and asynchrony are not simulated.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
# These read only the shape or type of their other tensors, or copy from them.
_ANY_DEVICES = {"copy_", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type"}
_INDEXING = {"__getitem__", "__setitem__"}
# These make the host wait for the device.
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "equal"}


class WrongDevice(RuntimeError):
    pass


def _device_of(tensor):
    return getattr(tensor.untyped_storage(), "simulated_device", None) or tensor.device


def _tensors(value):
    if isinstance(value, tuple | list):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []


def _put(result, device):
    for tensor in _tensors(result):
        if not tensor.is_meta:
            tensor.untyped_storage().simulated_device = device
    return result


def _parsed(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def _real(device):
    return CPU if device.type == "cuda" else device


class SimulatedGpus(TorchFunctionMode):
    def __init__(self, without_transfers_in):
        super().__init__()
        self.without_transfers_in = without_transfers_in
        self.products = Counter()  # linear layers run, by device
        self.waits = 0  # times that the host would have waited for a device
        self.contexts = set()  # the GPUs on which CUDA would have made one
        self.current = 0
        self.faults = {}  # by call ("init", "context", "kernel") and GPU: the words raised

    def call(self, name, index):
        if words := self.faults.get((name, index)):
            raise RuntimeError(words)

    def touch(self, index=None):
        index = self.current if index is None else _parsed(index).index
        self.call("init", index)
        self.call("context", index)
        self.contexts.add(index)
        return index

    def make_current(self, index):
        previous, self.current = self.current, index
        return previous

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        for kind in types:
            if not issubclass(kind, Tensor):  # a stand-in for a tensor, whose own work is watched
                with self:
                    return kind.__torch_function__(func, types, args, kwargs)
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            is_removed = sys._getframe(1).f_code.co_name == self.without_transfers_in
            return self._transfer(name, args, kwargs, is_removed)
        if name in ("__set__", "device", "_parse_to"):
            return func(*args, **kwargs)
        if kwargs.get("device") is not None:
            return self._create(func, args, kwargs)
        tensors = _tensors([*args, *kwargs.values()])
        device = self._common_device(name, args, tensors)
        if device.type != "cuda":
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise WrongDevice(f"can't convert {device} device type tensor to numpy")
        if name == "histc":  # only CUDA counts integers
            args = (args[0].float(), *args[1:])
        self.products[str(device)] += name == "linear"
        self.waits += name in _READS or name == "new_tensor" or _indexes_on_host(name, args)
        return _put(func(*args, **kwargs), device)

    def _attribute(self, getter, tensor):
        name = getter.__self__.__name__
        if name in ("shape", "dtype", "ndim"):
            return getter(tensor)
        device = _device_of(tensor)
        answers = {"device": device, "is_cpu": device == CPU, "is_cuda": device.type == "cuda"}
        return answers[name] if name in answers else _put(getter(tensor), device)

    def _transfer(self, name, args, kwargs, is_removed):
        tensor, *given = args
        source = device = _device_of(tensor)
        dtype = tensor.dtype
        if name in ("cpu", "cuda"):
            device = _parsed(name)
        for each in (*given, kwargs.get("device"), kwargs.get("dtype"), kwargs.get("other")):
            if isinstance(each, Tensor):
                device, dtype = _device_of(each), each.dtype
            elif isinstance(each, torch.dtype):
                dtype = each
            elif each is not None and not isinstance(each, bool):
                device = _parsed(each)
        if device.type == "cuda":
            self.touch(device)
        if is_removed:
            device = source
        if device != source and CPU in (device, source) and not kwargs.get("non_blocking"):
            self.waits += 1
        layout = kwargs.get("memory_format", torch.preserve_format)
        copy = device != source or kwargs.get("copy", False)
        return _put(tensor.to(_real(device), dtype, copy=copy, memory_format=layout), device)

    def _create(self, func, args, kwargs):
        device = _parsed(kwargs["device"])
        if device.type == "cuda":
            self.call("kernel", self.touch(device))
        result = func(*args, **kwargs | {"device": _real(device)})
        if func.__name__ in ("tensor", "as_tensor", "asarray", "new_tensor"):
            self.waits += device.type == "cuda"
            result = result.clone()  # it may share the storage of its argument
        return _put(result, device)

    @staticmethod
    def _common_device(name, args, tensors):
        if not tensors:
            return CPU
        first = _device_of(tensors[0])
        if name in _ANY_DEVICES:
            return first
        if name in _INDEXING:  # indices may be on the host, and assigning to a slice is a copy
            indices = _tensors(args[1])
            values = [each for each in args[2:] if isinstance(each, Tensor) and indices]
            tensors = [each for each in indices if _device_of(each) != CPU] + values
            devices = {first, *map(_device_of, filter(_is_placed, tensors))}
        else:
            devices = set(map(_device_of, filter(_is_placed, tensors))) or {CPU}
        if len(devices) > 1:
            found = " and ".join(sorted(map(str, devices)))
            raise WrongDevice(f"Expected all tensors of {name} on one device, but found {found}")
        return devices.pop()


def _is_placed(tensor):
    """A single number on the host goes with any device."""
    return tensor.dim() > 0 or _device_of(tensor) != CPU


def _indexes_on_host(name, args):
    """The host reads a mask to size the result, and a single index to take a view."""
    return name == "__getitem__" and any(
        index.dtype == torch.bool or not index.dim() for index in _tensors(args[1])
    )


@contextmanager
def simulated_gpus(free, without_transfers_in=None, *, integrated=False):
    """GPUs with these many bytes free. Functions named `without_transfers_in` move nothing."""
    gpus = SimulatedGpus(without_transfers_in)

    class HostGenerator(torch.Generator):
        def __new__(cls, device="cpu"):
            if _parsed(device).type == "cuda":
                gpus.touch(device)
            return super().__new__(cls)

    def properties(device=0):
        gpus.call("init", index := _parsed(device).index)
        speed = {"memory_clock_rate": 2_600_000, "memory_bus_width": 5120}
        return SimpleNamespace(uuid=f"uuid-{index}", is_integrated=integrated, **speed)

    replacements = {
        "device_count": lambda: len(free),
        "mem_get_info": lambda index: (free[gpus.touch(index)],) * 2,
        "max_memory_allocated": lambda index: 0,
        # transformers asks these when it chooses a kernel for experts.
        "get_device_capability": lambda device=None: (9, 0),
        "get_device_properties": properties,
        "synchronize": gpus.touch,
        "empty_cache": gpus.touch,
        "_exchange_device": lambda index: gpus.make_current(gpus.touch(index)),
        "_maybe_exchange_device": gpus.make_current,
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **replacements))
        stack.enter_context(mock.patch.object(torch, "Generator", HostGenerator))
        yield stack.enter_context(gpus)
