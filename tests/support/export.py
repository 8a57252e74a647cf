"""Files for the scan and export tests, written by their formats' own libraries."""

import os

import gguf
import numpy as np

FUZZ_CASES = int(os.environ.get("FUZZ_CASES", "1500"))


def write_gguf(path, tensors, metadata=None, *, architecture="dflash"):
    """`tensors` maps GGUF names to arrays, or to (array, quantization type)."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (metadata or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, value in tensors.items():
        if isinstance(value, np.ndarray):
            writer.add_tensor(name, value)
        else:
            writer.add_tensor(name, gguf.quantize(*value), raw_dtype=value[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def mutate(content, random):
    """A copy with a few bytes changed, inserted, removed or cut off."""
    content = bytearray(content)
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(content) or 1)
        match random.randrange(8):
            case 0:
                del content[at:]
            case 1:
                del content[at : at + random.randint(1, 8)]
            case 2:
                content[at:at] = random.randbytes(random.randint(1, 8))
            case 3:
                content[at : at + 8] = random.choice([b"\xff" * 8, bytes(8), b"\xff" * 7 + b"\x7f"])
            case 4 | 5:
                content[at : at + 1] = bytes([random.randrange(16)])
            case _:
                content[at : at + 1] = random.randbytes(1)
    return bytes(content)
