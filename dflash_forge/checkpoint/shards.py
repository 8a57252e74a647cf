"""A sharded checkpoint: its index, and the check that the shards hold what it lists."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from dflash_forge.checkpoint.header import Header, too_many_tensors
from dflash_forge.core import limits
from dflash_forge.core.findings import ForgeError

INDEX_SUFFIX = ".index.json"


def read_shards(
    index: Any, origin: str, read_header: Callable[[str], Header | None]
) -> dict[str, Header]:
    """The header of each shard, by file name. `read_header` gives None for a missing file."""
    listed = _tensors_by_shard(index, origin)
    headers: dict[str, Header] = {}
    count = 0
    for shard, names in listed.items():
        header = read_header(shard)
        if header is None:
            raise missing_shard(origin, shard, len(listed))
        if absent := names - {tensor.stored_name for tensor in header.tensors}:
            raise _bad_index(origin, f"it places {min(absent)} in {shard}, which does not hold it")
        count += len(header.tensors)
        if count > limits.TENSORS:
            raise too_many_tensors(origin)
        headers[shard] = header
    return headers


def missing_shard(origin: str, shard: str, count: int) -> ForgeError:
    return ForgeError(
        "shard-missing",
        f"{origin} needs {count} shards, and {shard} is missing.",
        "Download that shard into the same folder.",
    )


def _tensors_by_shard(index: Any, origin: str) -> dict[str, set[str]]:
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not weight_map:
        raise _bad_index(origin, "it has no weight_map")
    listed: dict[str, set[str]] = {}
    for name, shard in weight_map.items():
        if not isinstance(shard, str):
            raise _bad_index(origin, f"it gives no file name for {name}")
        listed.setdefault(shard, set()).add(name)
    if len(listed) > limits.SHARDS:
        raise ForgeError(
            "limit-exceeded",
            f"{origin} lists more than {limits.SHARDS:,} shards.",
            "Check that it is the drafter's index.",
        )
    for shard in listed:
        if not stays_inside(shard):
            raise _bad_index(origin, f"it names {shard!r}, which is outside its folder")
    return dict(sorted(listed.items()))


def stays_inside(shard: str) -> bool:
    # The name is judged, not where it leads: hub-cache shards are links out of their folder.
    spellings = (PurePosixPath(shard), PureWindowsPath(shard))
    return shard.isprintable() and all(
        path.parts and not path.anchor and ".." not in path.parts for path in spellings
    )


def _bad_index(origin: str, cause: str) -> ForgeError:
    return ForgeError(
        "index-invalid",
        f"{origin} is not a usable shard index: {cause}.",
        "Name the weights, or download the index and its shards again from one revision.",
    )
