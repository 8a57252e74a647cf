"""Seeded mutation of bytes and of JSON values. FUZZ_CASES sets how many inputs each parser gets."""

import copy
import os
import random

CASES = int(os.environ.get("FUZZ_CASES", "500"))

_PIECES = [
    *(bytes([c]) for c in b'{}[]",:\\ \n\t-.e019#/*\0\xff'),
    *(b"null", b"true", b"NaN", b"1e999", b"-0", b"\\ud800", b"\\u0000", b"\xef\xbb\xbf", b"//"),
    *(b"18446744073709551616", b'"__metadata__"', b"[" * 200),
]
_VALUES = [
    *(None, True, False, 0, -1, 1, 7, 1.5, 10**12, 10**400, 1e300, "", "x", "16", "nan", "\ud800"),
    *([], [[]], [None], [0], ["x"], [1, 1], [-5, 10**9], {}, {"x": {}}, {"rope_type": []}),
]


def mutated_bytes(seeds, seed=0):
    rng = random.Random(seed)
    for _ in range(CASES):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.choice([1, 1, 1, 2, 4])):
            at, span = rng.randrange(len(data) + 1), rng.choice([0, 1, 1, 1, 2, 8, 40])
            other = rng.randrange(len(data) + 1)
            choices = [b"", rng.choice(_PIECES), rng.randbytes(1), data[other : other + span]]
            data[at : at + span] = rng.choice(choices)
        yield bytes(data)


def mutated_values(seeds, seed=0):
    rng = random.Random(seed)
    for _ in range(CASES):
        value = copy.deepcopy(rng.choice(seeds))
        for _ in range(rng.choice([1, 1, 2, 3])):
            _mutate(value, rng)
        yield value


def _mutate(holder, rng):
    if not holder:
        return
    key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
    if isinstance(holder[key], dict | list) and rng.random() < 0.7:
        _mutate(holder[key], rng)
    elif rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(rng.choice(_VALUES))
