"""The slots are trained here, on states from transformers' own forward pass over other text."""

import json
import shlex
from types import SimpleNamespace

import gguf
import pytest
import torch
import transformers as hf
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

from benchmarks.training.fresh import pack_fc
from benchmarks.training.questions import questions
from dflash_forge import recover, validate
from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.drafters.model import Vocabulary
from dflash_forge.measure.texts import TextOptions
from dflash_forge.measure.tracer import Tracer
from dflash_forge.search.fingerprint import Directions, read_slots
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.load import load_target
from dflash_forge.targets.machine import PlacementOptions
from tests.support.cli import assert_fits_schema, forge, refusal
from tests.support.models import DFLASH2, HIDDEN, VOCABULARY, random_drafter
from tests.support.targets import save_config, save_target

WIDTH, DEPTH, TAPS = 128, 6, (0, 2, 3)
NORMED, EMBEDDING = "normed", "embedding"


def wide_target(seed):
    torch.manual_seed(seed)
    config = hf.Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=DEPTH,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        initializer_range=0.08,
        max_position_embeddings=512,
    )
    model = hf.Qwen3ForCausalLM(config).requires_grad_(False)
    model.model.norm.weight[::8] = -1.0  # real final norms negate some channels too
    return model


def trained_slots(model, start=None, steps=60):
    """For each layer, a projection that has learnt to predict the next tokens from it."""
    text = " ".join(questions(120)).encode("ascii", "ignore").replace(b"\n", b" ")
    tokens = torch.tensor(list(text[: 32 * 96])).view(32, 96) - 32
    states = {}
    for index, layer in enumerate(model.model.layers):
        layer.register_forward_hook(lambda _, __, out, at=index: states.update({at: out}))
    states[NORMED] = model.model(tokens).last_hidden_state
    states[EMBEDDING] = model.model.embed_tokens(tokens)
    inputs = torch.stack([each[:, 1:-1].flatten(0, 1) for each in states.values()])
    labels = tokens[:, 2:].flatten()
    fresh = 0.02 * torch.randn(len(inputs), WIDTH, WIDTH)
    slots = nn.Parameter(fresh if start is None else start.expand_as(fresh).clone())
    head, optimizer = torch.randn(WIDTH, VOCABULARY) / WIDTH**0.5, torch.optim.Adam([slots], 1e-2)
    for _ in range(steps):
        rows = torch.randint(len(labels), (64,))
        logits = F.rms_norm(inputs[:, rows] @ slots.mT, (WIDTH,)) @ head
        F.cross_entropy(logits.flatten(0, 1), labels[rows].repeat(len(inputs))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return dict(zip(states, slots.detach(), strict=True))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    model = wide_target(seed=0)
    target = save_target(model, tmp_path_factory.mktemp("wide"))
    return SimpleNamespace(target=target, slots=trained_slots(model))


def write_weights(folder, slots, **variant):
    vocabulary = Vocabulary(*torch.zeros(2, VOCABULARY, WIDTH))
    shape = {"hidden_size": WIDTH, "num_target_layers": DEPTH}
    drafter = random_drafter(0, vocabulary, target_layer_ids=TAPS, **shape, **variant)
    tensors = drafter.state_dict() | {"fc.weight": torch.cat(list(slots), dim=1)}
    save_file(tensors, folder / "model.safetensors")
    return drafter.config


def read(wide, folder, layers, **options):
    write_weights(folder, map(wide.slots.get, layers))
    return recover(folder, wide.target, only="taps", **options)


def taps_of(report):
    field = report.fields["target_layer_ids"]
    return tuple(field.value), field.source


def codes(report):
    return {finding.code for finding in report.findings}


@pytest.mark.parametrize("variant", [{}, DFLASH2], ids=["dflash", "dflash2"])
def test_one_pass_of_the_target_gives_the_taps(wide, tmp_path, variant):
    write_weights(tmp_path, map(wide.slots.get, TAPS), **variant)
    outcome = forge("recover", tmp_path, "--target", wide.target, "--only", "taps", "--json")
    report = outcome.json
    assert_fits_schema(report, "recover")
    assert (outcome.status, report["target_passes"], report["passes"]) == (0, 1, 0)
    shown = {n: f["value"] for n, f in report["fields"].items() if f["source"] == "read"}
    assert shown == {"target_layer_ids": list(TAPS)}
    written = json.loads((tmp_path / "config.json").read_text())
    assert written["dflash_config"]["target_layer_ids"] == list(TAPS)


def test_the_command_that_infer_config_gives_corrects_the_taps(wide, tmp_path):
    write_weights(tmp_path, map(wide.slots.get, TAPS))
    inferred = forge(
        "infer-config", tmp_path, "-t", wide.target, "--set", "mask_token_id=9", "--json"
    )
    (fix,) = [each["fix"] for each in inferred.json["findings"] if each["code"] == "values-assumed"]
    outcome = forge(*shlex.split(fix.split("`")[1])[1:])
    assert outcome.status == 0 and "but fc reads [0, 2, 3]" in outcome.text
    rows = [line.split()[-1] for line in outcome.stdout.splitlines() if line.startswith("tap at")]
    assert tuple(row.index("█") for row in rows) == TAPS
    written = json.loads((tmp_path / "config.recovered.json").read_text())["dflash_config"]
    assert (written["target_layer_ids"], written["mask_token_id"]) == (list(TAPS), 9)


@pytest.mark.parametrize(("layer", "last"), [(DEPTH - 1, "raw"), (NORMED, "normed")])
def test_the_last_layer_is_told_raw_from_normed(wide, tmp_path, layer, last):
    report = read(wide, tmp_path, (0, 2, layer))
    assert (taps_of(report), report.last_tap) == (((0, 2, DEPTH - 1), "read"), last)


@pytest.mark.parametrize(
    ("layers", "code"), [((3, 0, 2), "taps-unsorted"), ((0, 2, 2), "taps-duplicate")]
)
def test_slots_out_of_order_or_repeated_are_reported(wide, tmp_path, layers, code):
    report = read(wide, tmp_path, layers)
    assert taps_of(report) == (layers, "read") and code in codes(report)


def test_a_slot_that_reads_the_embedding_is_in_doubt(wide, tmp_path):
    report = read(wide, tmp_path, (EMBEDDING, 2, 3))
    assert [slot.peak.is_clear for slot in report.taps] == [False, True, True]
    assert taps_of(report)[1] == "assumed" and "tap-is-embedding" in codes(report)


def test_a_fine_tune_keeps_the_old_peak_so_fc_alone_measures_no_tap(wide, tmp_path):
    moved = trained_slots(wide_target(seed=0), start=wide.slots[3], steps=5)[4]
    spec = write_weights(tmp_path, [wide.slots[0], wide.slots[2], moved])
    save_config(spec, tmp_path / "config.json", target_layer_ids=(0, 2, 4))
    report = recover(tmp_path, wide.target, only="taps", write=True)
    assert taps_of(report) == (TAPS, "read") and not any(slot.measured for slot in report.taps)
    assert "fine-tuned" in next(x.fix for x in report.findings if x.code == "taps-differ")
    # Whoever knows of the fine-tune puts its taps back, and is not told to undo that.
    report.config["dflash_config"]["target_layer_ids"] = [0, 2, 4]
    report.output.write_text(json.dumps(report.config))
    assert "differs-from-measured" not in codes(validate(report.output, weights=tmp_path))


def test_the_directions_of_one_pass_serve_any_fc_and_any_change_in_one(wide):
    with Tracer(load_target(wide.target), TextOptions.parse(None), PlacementOptions()) as tracer:
        directions = Directions.of(tracer)
    for taps in (TAPS, (1, 4)):
        slots = [wide.slots[tap] for tap in taps]
        assert (
            directions.likeliest_taps(slots) == [x.tap for x in directions.peaks(slots)] == [*taps]
        )
    slots = [wide.slots[NORMED], wide.slots[EMBEDDING], torch.randn_like(wide.slots[NORMED])]
    assert directions.likeliest_taps(slots) == [DEPTH - 1, -1, None]
    moved = trained_slots(wide_target(seed=0), start=wide.slots[3], steps=5)[4]
    peaks = directions.peaks([moved, moved - wide.slots[3], moved - moved])
    assert [peak.tap if peak.is_clear else None for peak in peaks] == [3, 4, None]


def test_four_bits_are_enough(wide, tmp_path):
    write_weights(tmp_path, map(wide.slots.get, TAPS))
    pack_fc(tmp_path / "model.safetensors")
    assert taps_of(recover(tmp_path, wide.target, only="taps")) == (TAPS, "read")


def test_eagle3_gets_its_taps_and_no_config(wide, tmp_path):
    fc = torch.cat([wide.slots[layer] for layer in TAPS], dim=1)
    tensors = {"fc.weight": fc, "midlayer.hidden_norm.weight": torch.ones(WIDTH)}
    save_file(tensors, tmp_path / "model.safetensors")
    report = recover(tmp_path, wide.target, only="taps", write=True)
    assert taps_of(report) == (TAPS, "read") and "taps-only" in codes(report)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize("stated", [(0, 2, 4), (0, 1, 4)])
def test_a_stated_tap_stays_where_fc_is_silent(wide, tmp_path, stated):
    spec = write_weights(tmp_path, [wide.slots[0], wide.slots[2], torch.randn(WIDTH, WIDTH)])
    save_config(spec, tmp_path / "config.json", target_layer_ids=stated)
    report = recover(tmp_path, wide.target, only="taps")
    assert taps_of(report) == ((0, 2, 4), "assumed")
    claims = [finding.message for finding in report.findings if finding.code == "taps-differ"]
    assert [claim.endswith("reads [0, 2, ?].") for claim in claims] == [True] * (stated[1] != 2)


@pytest.mark.parametrize("cause", ["untrained", "another model"])
def test_no_peak_is_an_answer(wide, tmp_path, cause):
    slots = torch.randn(3, WIDTH, WIDTH)
    if cause == "another model":
        slots = map(trained_slots(wide_target(seed=1)).get, TAPS)
    write_weights(tmp_path, slots)
    report = recover(tmp_path, wide.target, only="taps", write=True)
    assert not report.ok and report.config is None
    assert not any(slot.peak.is_clear for slot in report.taps)
    assert [each for each in ("untrained", "another model") if each in report.answer] == [cause]
    assert ("faded" in report.answer) is (cause != "untrained")


def test_an_fc_that_cannot_be_read_is_refused(wide, planted, tmp_path):
    write_weights(tmp_path, torch.full((3, WIDTH, WIDTH), torch.nan))
    only = "--target", wide.target, "--only", "taps"
    assert refusal("recover", tmp_path, *only)["code"] == "drafter-not-finite"
    assert refusal("recover", planted.drafter, *only)["code"] == "target-mismatch"


def as_pickle(tensors, path):
    torch.save(tensors, path)


def as_fp8(tensors, path):
    save = save_file if path.suffix == ".safetensors" else torch.save
    scale = tensors["fc.weight"].abs().amax(1, keepdim=True) / 448
    weight = (tensors["fc.weight"] / scale).to(torch.float8_e4m3fn)
    save(tensors | {"fc.weight": weight, "fc.weight_scale": scale}, path)


def as_mlx(tensors, path):
    """Every projection in 8 bits, four to a word."""
    for name, weight in list(tensors.items()):
        if weight.dim() == 2:
            groups, module = weight.unflatten(1, (-1, 16)), name.removesuffix(".weight")
            low, high = groups.aminmax(dim=-1)
            scales = (high - low) / 255
            codes = ((groups - low[..., None]) / scales[..., None]).round().to(torch.uint8)
            packed = codes.flatten(1).view(torch.uint32)
            tensors |= {name: packed, f"{module}.scales": scales, f"{module}.biases": low}
    save_file(tensors, path)


def as_gguf(tensors, path):
    kind, writer = gguf.GGMLQuantizationType.Q8_0, gguf.GGUFWriter(path, "dflash")
    writer.add_tensor(
        "fc.weight", gguf.quantize(tensors["fc.weight"].numpy(), kind), raw_dtype=kind
    )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize(
    ("write", "suffix", "error"),
    [
        (as_pickle, "pt", 0),
        (as_fp8, "safetensors", 0.05),
        (as_fp8, "pt", 0.05),
        (as_mlx, "safetensors", 0.01),
        (as_gguf, "gguf", 0.01),
    ],
)
def test_fc_is_read_however_it_is_stored(tmp_path, write, suffix, error):
    drafter, path = random_drafter(), tmp_path / f"model.{suffix}"
    write(dict(drafter.state_dict()), path)
    target = TargetFacts("target", "local", HIDDEN, DEPTH, VOCABULARY)
    first, second = read_slots(open_checkpoint(path), target)
    difference = torch.cat([first, second], dim=1) - drafter.fc.weight
    assert difference.norm() <= error * drafter.fc.weight.norm()
