import contextlib
import json
import struct

import gguf
import numpy as np
import pytest

from dflash_forge.checkpoint.gguf import gguf_name, read_gguf, zlab_name
from dflash_forge.checkpoint.values import read_values
from dflash_forge.config.gguf import read_gguf_config
from dflash_forge.core.findings import ForgeError
from dflash_forge.drafters.registry import TABLE
from tests.support.export import write_gguf
from tests.support.fuzzing import CASES, mutated_bytes

FC = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)
METADATA = {
    "dflash.block_count": 2,
    "dflash.attention.layer_norm_rms_epsilon": 1e-5,
    "dflash.attention.causal": False,
    "dflash.attention.sliding_window": 8,
    "dflash.attention.sliding_window_pattern": [True, False],
    "dflash.target_layers": [2, 9],
    "tokenizer.ggml.tokens": ["a"] * 300,
}


@pytest.fixture
def sound(tmp_path):
    tensors = {
        "fc.weight": (FC, gguf.GGMLQuantizationType.Q8_0),
        "blk.11.attn_q.weight": (FC, gguf.GGMLQuantizationType.BF16),
        "enc.output_norm.weight": FC[0],
    }
    return write_gguf(tmp_path / "draft.gguf", tensors, METADATA)


def test_tensors_are_where_the_gguf_library_finds_them(sound):
    ours = read_gguf(sound).tensors
    assert list(ours) == ["fc.weight", "layers.11.self_attn.q_proj.weight", "hidden_norm.weight"]
    for tensor, theirs in zip(ours.values(), gguf.GGUFReader(sound).tensors, strict=True):
        assert (tensor.stored_name, tensor.dtype) == (theirs.name, theirs.tensor_type.name)
        assert (tensor.offset, tensor.nbytes) == (theirs.data_offset, theirs.n_bytes)
        expected = gguf.dequantize(theirs.data, theirs.tensor_type)
        np.testing.assert_array_equal(read_values(tensor), expected, strict=True)


def test_metadata_keeps_short_values_and_counts_long_arrays(sound):
    assert read_gguf(sound).metadata == {
        **METADATA,
        "general.architecture": "dflash",
        "tokenizer.ggml.tokens": {"length": 300},
    }


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("norm.weight", "output_norm.weight"),
        ("layers.3.mlp_conv.base_kernel", "blk.3.ffn_conv_base"),
        ("layers.0.self_attn.attention_sink_bias", "blk.0.attn_sinks.weight"),
        ("candidate_selector.successor_codebook", "selector_successor.weight"),
    ],
)
def test_names_translate_both_ways(ours, theirs):
    assert (gguf_name(ours), zlab_name(theirs)) == (theirs, ours)


def put(at, layout, value):
    packed = struct.pack(layout, value)
    return lambda content: content[:at] + packed + content[at + len(packed) :]


def after(marker, skip, layout, value):
    return lambda content: put(content.index(marker) + len(marker) + skip, layout, value)(content)


@pytest.mark.parametrize(
    ("damage", "code", "cause"),
    [
        (lambda content: b"", "file-empty", "empty"),
        (lambda content: b"version https://git-lfs.github.com", "file-lfs-pointer", "LFS"),
        (lambda content: b"<html>" + content, "file-html", "HTML"),
        (lambda content: b"junk" + content, "checkpoint-malformed", "does not start"),
        (lambda content: content[:40], "checkpoint-truncated", "header runs past"),
        (lambda content: content[:-40], "checkpoint-truncated", "enc.output_norm.weight"),
        (put(4, "<I", 1), "gguf-unsupported", "version 1"),
        (put(4, ">I", 3), "gguf-unsupported", "big-endian"),
        (put(8, "<Q", 2**60), "limit-exceeded", "tensors"),
        (put(24, "<Q", 2**63), "checkpoint-truncated", "header runs past"),
        (after(b"ggml.tokens", 8, "<Q", 2**40), "limit-exceeded", "strings"),
        (after(b"ggml.tokens", 16, "<Q", 2**64 - 1), "checkpoint-truncated", "header runs past"),
        (after(b"ggml.tokens", 4, "<I", 9), "checkpoint-malformed", "array"),
        (after(b"block_count", 0, "<I", 77), "checkpoint-malformed", "unknown type 77"),
        (after(b"fc.weight", 0, "<I", 9), "checkpoint-malformed", "9 dimensions"),
        (after(b"fc.weight", 4, "<Q", 33), "checkpoint-malformed", "whole Q8_0 blocks"),
        (after(b"fc.weight", 20, "<I", 999), "gguf-unsupported", "type 999"),
        (after(b"fc.weight", 24, "<Q", 1), "checkpoint-malformed", "multiple of 32"),
        (after(b"fc.weight", 24, "<Q", 64), "checkpoint-malformed", "overlap"),
    ],
)
def test_damage_is_named(sound, damage, code, cause):
    sound.write_bytes(damage(sound.read_bytes()))
    with pytest.raises(ForgeError, match=cause) as refusal:
        read_gguf(sound)
    assert refusal.value.finding.code == code
    assert str(sound) in refusal.value.finding.message


def test_one_part_of_a_split_file_is_refused(tmp_path):
    with pytest.raises(ForgeError, match="llama-gguf-split"):
        read_gguf(write_gguf(tmp_path / "part.gguf", {"fc.weight": FC}, {"split.count": 2}))


def test_fuzzed_files_are_read_or_refused(tmp_path):
    tensors = {"fc.weight": (FC[:1], gguf.GGMLQuantizationType.Q8_0), "d2t": np.arange(3)}
    short = {**METADATA, "tokenizer.ggml.tokens": ["a", "bc"]}
    seeds = [
        write_gguf(tmp_path / "seed.gguf", tensors, keys).read_bytes() for keys in (METADATA, short)
    ]
    path, read = tmp_path / "fuzzed.gguf", 0
    for content in mutated_bytes(seeds):
        path.unlink(missing_ok=True)  # truncating instead makes some file systems flush
        path.write_bytes(content)
        with contextlib.suppress(ForgeError):
            checkpoint = read_gguf(path)
            assert all(t.offset + t.nbytes <= len(content) for t in checkpoint.tensors.values())
            json.dumps(checkpoint.metadata, allow_nan=False)
            read_gguf_config(checkpoint.metadata, "fuzzed", TABLE)
            read += 1
    assert 0 < read < CASES
