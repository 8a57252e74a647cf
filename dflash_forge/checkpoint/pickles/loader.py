"""The one way in which a checkpoint's pickle is opened: torch's weights-only loader."""

from __future__ import annotations

import re
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray

from dflash_forge.core import files
from dflash_forge.core.findings import ForgeError

_DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}
# Plain data that trainers save beside the weights: arguments, paths, a defaultdict's factory,
# numpy's random state.
_PLAIN_CLASSES = (
    *("argparse.Namespace", "types.SimpleNamespace", "torch.torch_version.TorchVersion"),
    *("decimal.Decimal", "fractions.Fraction", "uuid.UUID"),
    *(f"datetime.{kind}" for kind in ("datetime", "date", "time", "timedelta", "timezone")),
    *(f"builtins.{kind}" for kind in ("frozenset", "range", "slice")),
    *(f"builtins.{kind}" for kind in ("int", "float", "str", "bool", "list", "dict", "tuple")),
    *(f"pathlib{old}.{kind}Path" for old in ("", "._local") for kind in ("Posix", "Windows")),
    *("numpy.ndarray", "numpy.dtype"),
    *(f"numpy.{c}.multiarray.{f}" for c in ("core", "_core") for f in ("_reconstruct", "scalar")),
)
_SAVE_PLAINLY = (
    "In the environment that trained it, save the weights alone, with their settings as a plain "
    'dict: torch.save({"state_dict": model.state_dict(), "config": settings}, FILE).'
)


class Record:
    """Stands in for a class that a pickle names. It keeps the object's state and runs nothing."""

    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


def _empty_dict(*_: object) -> dict[Any, Any]:
    return {}


def _empty_list(*_: object) -> list[Any]:
    return []


# The loader fills only plain containers, so it is given those to fill.
_CONTAINERS = ((_empty_dict, "collections.defaultdict"), (_empty_list, "collections.deque"))


def load_file(path: Path) -> Any:
    """Tensors are mapped, so no value is read. torch's format from before 1.6 is read whole."""
    with files.open_binary(path) as stream:
        is_zip = stream.read(2) == b"PK"
    return load(path, str(path), mmap=is_zip and _is_uncompressed(path))


def load(
    source: Path | BinaryIO, origin: str, *, mmap: bool = False, records: Sequence[str] = ()
) -> Any:
    """`records` names more classes to be read as a `Record`."""
    stand_ins: list[Any] = [*_CONTAINERS, *((Record, name) for name in (*_PLAIN_CLASSES, *records))]
    try:
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as failure:  # a damaged pickle can raise anything
        raise _refusal(origin, str(failure)) from None


def dtype_name(dtype: torch.dtype, name: str, origin: str) -> str:
    if dtype not in _DTYPES:
        message = f"{name} in {origin} is stored as {dtype}, which cannot be read."
        raise ForgeError("dtype-unsupported", message, "Use the unquantized checkpoint.")
    return _DTYPES[dtype]


def holds_values(tensor: torch.Tensor) -> bool:
    """As against a sparse or a meta tensor, or one rank's part of a distributed one."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and tensor.layout == torch.strided and not tensor.is_meta


def as_bytes(tensor: torch.Tensor) -> NDArray[np.uint8]:
    """In row-major order. Nothing is copied if the tensor is already laid out so."""
    flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy()


def damaged(origin: str, cause: str) -> ForgeError:
    message = f"{origin} is damaged: {cause}."
    return ForgeError("checkpoint-malformed", message, "Copy or save it again.")


def _is_uncompressed(path: Path) -> bool:
    """torch maps a compressed archive too, and then gives wrong values."""
    try:
        with zipfile.ZipFile(path) as archive:
            return all(each.compress_type == zipfile.ZIP_STORED for each in archive.infolist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        raise ForgeError(
            "checkpoint-truncated",
            f"{path} is cut short: the archive has no usable table of contents at its end.",
            "If the trainer is still writing it, wait; otherwise copy or save it again.",
        ) from None


def _refusal(origin: str, said: str) -> ForgeError:
    """torch's own message advises turning the protection off, so it is not passed on."""
    if named := re.search(r"GLOBAL (\S{1,200})|to load (DTensor)|(TorchScript) archive", said):
        message = f"{origin} asks for {named[named.lastindex or 1]}, and loading that runs code."
        return ForgeError("checkpoint-pickle", message, _SAVE_PLAINLY)
    if "unable to mmap" in said:
        message = f"{origin} could not be mapped: it may be larger than memory and swap together."
        return ForgeError("file-unreadable", message, "Add swap, or save the weights alone.")
    return ForgeError(
        "checkpoint-pickle",
        f"torch's weights-only loader cannot read {origin}: it is damaged, or was not written by "
        "torch.save with its default protocol.",
        f"Copy it again if it is damaged. {_SAVE_PLAINLY}",
    )
