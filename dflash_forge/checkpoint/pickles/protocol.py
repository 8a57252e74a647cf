"""A bare pickle of protocol 4 or 5, respelled so that torch's weights-only loader can read it.

That loader knows only protocol 2. Opcodes are translated here one by one; none is carried out.
"""

from __future__ import annotations

import io
import pickle
import pickletools
import struct
import zipfile
from typing import Any

from dflash_forge.checkpoint.pickles.loader import damaged
from dflash_forge.core import files, limits

_TEXTS = ("SHORT_BINUNICODE", "BINUNICODE")
_GETS = ("BINGET", "LONG_BINGET")


def as_torch_archive(data: bytes, origin: str) -> io.BytesIO:
    try:
        respelled = _in_protocol_2(data, origin)
    except (ValueError, IndexError, TypeError):
        raise damaged(origin, "it is not a whole pickle") from None
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("archive/data.pkl", respelled)
        archive.writestr("archive/version", "3")
    stream.seek(0)
    return stream


def _in_protocol_2(data: bytes, origin: str) -> bytes:
    # Text stays a str until the end, since two of them may yet turn out to name a class.
    out: list[Any] = [pickle.PROTO + b"\x02"]
    texts: dict[int, str] = {}
    memoized = 0
    stream = io.BytesIO(data)
    for opcode, argument, start in pickletools.genops(stream):
        if opcode.name in _TEXTS:
            out.append(argument)
        elif opcode.name in _GETS and argument in texts:
            out.append(texts[argument])
        elif opcode.name == "MEMOIZE":
            if isinstance(out[-1], str):
                texts[memoized] = out[-1]
            else:
                out.append(pickle.LONG_BINPUT + struct.pack("<I", memoized))
            memoized += 1
        elif opcode.name == "STACK_GLOBAL":
            out[-2:] = [pickle.GLOBAL + f"{out[-2]:.200}\n{out[-1]:.200}\n".encode()]
        elif opcode.name not in ("PROTO", "FRAME"):
            out.append(data[start : stream.tell()])
    if sum(map(len, out)) > limits.LARGE_JSON_BYTES:
        raise files.too_large(origin, limits.LARGE_JSON_BYTES)
    return b"".join(_text(part) if isinstance(part, str) else part for part in out)


def _text(text: str) -> bytes:
    encoded = text.encode()
    return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded
