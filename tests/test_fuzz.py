"""Whatever the input, a parser returns or raises ForgeError."""

import gzip
import json
import struct
from collections import Counter
from contextlib import suppress

import safetensors

from dflash_forge import ForgeError
from dflash_forge.checkpoint.folders import tensors_by_shard
from dflash_forge.checkpoint.safetensors import parse_header
from dflash_forge.checkpoint.table import Checkpoint, Tensor, by_normal_name
from dflash_forge.config.dialects import read_stated, recorded_target, write_speculators, write_zlab
from dflash_forge.core import jsontext
from dflash_forge.drafters.inference import infer_fields
from dflash_forge.drafters.overrides import parse_assignments
from dflash_forge.drafters.reference import find_reference
from dflash_forge.drafters.registry import TABLE, dissect
from dflash_forge.measure.prompt_files import read_conversations, read_prompts
from dflash_forge.targets.config import read_target_config
from dflash_forge.targets.tokens import read_tokenizer
from tests.support import traffic
from tests.support.checkpoints import drafter_shapes, header_of, reduced_vocabulary
from tests.support.fuzzing import mutated_bytes, mutated_values

SPECS = [find_reference(name).stated for name in ("Kimi-K2.5-DFlash", "Qwen3.8-27B-DFlash2")]
CONFIGS = [write_zlab(spec) for spec in SPECS] + [write_speculators(SPECS[1], "org/target")]
TARGET = {"hidden_size": 32, "num_hidden_layers": 12, "vocab_size": 200, "eos_token_id": [1, 2]}


def assert_accepts_some_and_refuses_some(parse, inputs):
    outcomes = Counter()
    for given in inputs:
        try:
            parse(given)
            outcomes["accepted"] += 1
        except ForgeError as failure:
            assert failure.finding.message and failure.finding.fix
            outcomes["refused"] += 1
    assert outcomes["accepted"] and outcomes["refused"]


def table_of(shapes):
    header, _ = header_of(shapes)
    tensors = [
        Tensor(name, t["dtype"], tuple(t["shape"]), None, 0, 0) for name, t in header.items()
    ]
    return Checkpoint("fuzz", "safetensors", by_normal_name(tensors, "fuzz"), 0)


def test_fuzz_headers_agree_with_the_safetensors_library():
    shapes = {"a.weight": (2, 3), "b": ("F32", ()), "c": ("U8", (0, 4)), "d": ("I64", (1,))}
    header, payload = header_of(shapes, metadata={"format": "pt"})
    raw = json.dumps(header, separators=(",", ":")).encode()

    def framed(text):
        return struct.pack("<Q", len(text)) + text + bytes(payload)

    def cases():
        # Rare disagreements that longer runs have found.
        for old, new in ((b'"d"', b'"c"'), (b"[0,12]", b"[-0,12]"), (b'"d"', b'"b"')):
            yield framed(raw.replace(old, new))
        yield from mutated_bytes([framed(raw)])
        yield from map(framed, mutated_bytes([raw], 1))
        yield from (framed(json.dumps(value).encode()) for value in mutated_values([header]))

    valid = 0
    for data in cases():
        theirs = ours = None
        with suppress(safetensors.SafetensorError):
            theirs = {name: t["shape"] for name, t in safetensors.deserialize(data)}
        with suppress(ForgeError):
            parsed = parse_header(lambda count, data=data: (data[:count], len(data)), "fuzz")
            ours = {name: list(tensor.shape) for name, tensor in parsed.tensors.items()}
        assert ours == theirs, data
        valid += ours is not None
    assert valid


def test_fuzz_tensor_tables():
    shapes = drafter_shapes(layers=1, dflash2=True) | reduced_vocabulary(32, 200, 50)
    plain = {name: [*(s[1] if isinstance(s[0], str) else s)] for name, s in shapes.items()}

    def parse(mutated):
        sizes = {
            name: tuple(n for n in shape if type(n) is int and n >= 0)
            for name, shape in mutated.items()
            if isinstance(shape, list)
        }
        table = table_of(sizes)
        dissect(table)

    assert_accepts_some_and_refuses_some(parse, mutated_values([plain]))


def test_fuzz_shard_indexes():
    index = {"metadata": {}, "weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    assert_accepts_some_and_refuses_some(
        lambda value: tensors_by_shard(value, "fuzz"), mutated_values([index])
    )


def test_fuzz_json_text_agrees_with_the_standard_library():
    text = json.dumps(CONFIGS[1]["dflash_config"] | {"url": "a//b,]#"}, indent=1)
    loose = "// note\n" + text[:-2] + ", /* more */\n}"

    def parse(data):
        document = jsontext.decode_json(data, "fuzz")
        if not document.findings:
            assert document.value == json.loads(data)

    seeds = [text.encode(), loose.encode(), text.encode("utf-16")]
    assert_accepts_some_and_refuses_some(parse, mutated_bytes(seeds))


def test_fuzz_drafter_configs():
    def parse(config):
        recorded_target(config, "fuzz")
        spec = read_stated(config, "fuzz", TABLE)
        write_zlab(spec), write_speculators(spec, "org/target")

    assert_accepts_some_and_refuses_some(parse, mutated_values(CONFIGS))


def test_fuzz_target_configs():
    anatomy = dissect(table_of(drafter_shapes()))
    rope = {"rope_type": "yarn", "factor": 4, "rope_theta": 1e6, "mrope_section": [1, 2]}
    seeds = [
        TARGET | {"rope_scaling": rope, "layer_types": ["full_attention"], "rms_norm_eps": 1e-5},
        {"text_config": TARGET | {"rope_parameters": {"full_attention": rope}}, "pad_token_id": 0},
    ]

    def parse(config):
        target = read_target_config(config, "fuzz", "fuzz", "local")
        write_zlab(infer_fields(anatomy, target, references=()).stated)

    assert_accepts_some_and_refuses_some(parse, mutated_values(seeds))


def test_fuzz_tokenizers():
    added = {"id": 2, "content": "<s>", "special": True}
    tokenizer = {
        "tokenizer.json": {"added_tokens": [added], "model": {"vocab": {"a": 0, "b": 1}}},
        "tokenizer_config.json": {"added_tokens_decoder": {"2": added}, "bos_token": added},
    }

    def parse(given):
        read_tokenizer(lambda n: json.dumps(given[n]).encode() if n in given else None, "fuzz")

    assert_accepts_some_and_refuses_some(parse, mutated_values([tokenizer]))


def test_fuzz_assignments():
    anatomy = dissect(table_of(drafter_shapes()))
    target = read_target_config(TARGET, "fuzz", "fuzz", "local")
    seeds = [b"target_layer_ids=[1, 5, 9]", b"layer_types=sliding,full", b"rope_theta=1e7"]
    seeds += [b'rope_scaling={"type":"yarn","factor":4}', b"is_causal=false", b"head_dim=16"]

    def parse(data):
        overrides = parse_assignments([data.decode(errors="surrogateescape")])
        write_zlab(infer_fields(anatomy, target, overrides=overrides, references=()).stated)

    assert_accepts_some_and_refuses_some(parse, mutated_bytes(seeds))


def test_fuzz_prompt_files(tmp_path):
    path = tmp_path / "prompts"
    seeds = [b'["one", "two"]', b'"one"\n{"prompt": "two"}\n', b"one\r\n\r\ntwo"]
    seeds += [b'{"messages": [{"role": "user", "content": "one"}]}\n{"prompt": "two"}']
    seeds += [b'id;prompt\r\n1;"caf\xe9"\r\n2;two', b'{\n"prompt": "a"\n}\n{\n"prompt": "b"\n}']
    seeds += [gzip.compress(seeds[1], mtime=0), traffic.parquet([{"prompt": "one"}])]

    def parse(data):
        path.unlink(missing_ok=True)  # truncating instead makes some file systems flush
        path.write_bytes(data)
        assert all(prompt.messages for prompt in read_prompts(path).prompts)

    assert_accepts_some_and_refuses_some(parse, mutated_bytes(seeds))


def test_fuzz_rows_of_traffic():
    def parse(row):
        for read in (read_prompts, read_conversations):
            for prompt in read([row], by="id").prompts:
                assert prompt.key and isinstance(prompt.label, str)

    seeds = [{"id": 1, **form(traffic.WEATHER)[-1]} for form in traffic.FORMS]
    assert_accepts_some_and_refuses_some(parse, mutated_values(seeds))
