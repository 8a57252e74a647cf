import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from dflash_forge.checkpoint import values
from dflash_forge.checkpoint.anatomy import Anatomy, Geometry
from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.drafters.scan import scan_checkpoint
from tests.support.checkpoints import drafter_shapes
from tests.support.cli import forge, refused
from tests.support.export import write_gguf

FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float8_e5m2, torch.float8_e4m3fn]
THREE_TAPS = Anatomy("dflash", Geometry(200, 1, 1, 1, 8, 8, num_taps=3))


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def trained(rows, columns):
    return noise(rows, columns) * torch.linspace(0.02, 0.2, rows)[:, None]


@pytest.fixture
def save(tmp_path):
    def save(tensors):
        save_file(tensors, tmp_path / "model.safetensors")
        return open_checkpoint(tmp_path)

    return save


@pytest.fixture
def scan(save):
    return lambda tensors, **options: scan_checkpoint(save(tensors), THREE_TAPS, **options)


def codes(result):
    return [finding.code for finding in result.findings]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("BF16", torch.bfloat16),
        ("F16", torch.float16),
        ("F8_E4M3", torch.float8_e4m3fn),
        ("F8_E5M2", torch.float8_e5m2),
        ("F8_E4M3FNUZ", torch.float8_e4m3fnuz),
        ("F8_E5M2FNUZ", torch.float8_e5m2fnuz),
        ("F8_E8M0", torch.float8_e8m0fnu),
    ],
)
def test_every_bit_pattern_decodes_as_in_torch(name, dtype):
    stored = np.arange(1 << 16, dtype="<u2").view(np.uint8)
    expected = torch.from_numpy(stored).view(dtype).float().numpy()
    np.testing.assert_array_equal(values.decode(stored, name), expected, strict=True)


def test_pieces_line_up_across_types(save):
    tensors = save({"a": noise(700, 300), "b": noise(700, 300).bfloat16()}).tensors
    a, b = (list(values.iter_values(tensors[name])) for name in "ab")
    assert len(a) > 1
    assert [piece.size for piece in a] == [piece.size for piece in b]
    np.testing.assert_array_equal(np.concatenate(a), noise(700, 300).ravel())


def test_a_file_that_shrank_is_reported(save):
    checkpoint = save({"a": noise(10, 10)})
    checkpoint.files[0].write_bytes(checkpoint.files[0].read_bytes()[:-1])
    with refused("checkpoint-truncated"):
        scan_checkpoint(checkpoint, THREE_TAPS)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("sign", [1, -1])
def test_one_nan_in_the_last_place_is_found(scan, dtype, sign):
    weight = trained(1000, 600)
    weight[-1, -1] = np.copysign(np.nan, sign)
    result = scan({"w.weight": weight.to(dtype)})
    assert [(s.name, s.nan, s.inf) for s in result.suspects] == [("w.weight", 1, 0)]
    assert [(f.code, f.severity) for f in result.findings] == [("tensor-nan", "error")]


@pytest.mark.parametrize("dtype", FLOATS[:4])
@pytest.mark.parametrize("value", [np.inf, -np.inf])
def test_infinity_is_not_taken_for_nan(scan, dtype, value):
    result = scan({"w.weight": torch.tensor([1, value, -2, value]).to(dtype)})
    assert (codes(result), result.suspects[0].inf) == (["tensor-inf"], 2)


@pytest.mark.parametrize("dtype", FLOATS)
def test_extreme_finite_values_are_sound(scan, dtype):
    limits = torch.finfo(dtype)
    tensors = {
        "large.weight": torch.tensor([limits.max, limits.min]).to(dtype),
        "small.weight": torch.tensor([0, -limits.tiny]).to(dtype),
        "empty.weight": torch.zeros(0, 4).to(dtype),
    }
    assert scan(tensors).findings == ()


def test_zeros_count_only_where_they_are_unusual(scan):
    index = torch.zeros(4, dtype=torch.int64)
    result = scan({"w.weight": torch.tensor([0.0, -0.0]), "w.bias": torch.zeros(4), "d2t": index})
    assert codes(result) == ["tensor-all-zero"]
    assert [suspect.name for suspect in result.suspects] == ["w.weight"]


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_untrained_matrices_are_told_from_trained_ones(scan, dtype):
    torch.manual_seed(0)
    tensors = {
        "normal.weight": noise(256, 256) * 0.02,
        "uniform.weight": torch.nn.Linear(256, 256).weight.detach(),
        "grown.weight": noise(256, 256) * 0.021,
        "uneven.weight": noise(256, 256) * 0.02 * torch.linspace(0.88, 1.11, 256)[:, None],
    }
    result = scan({name: tensor.to(dtype) for name, tensor in tensors.items()})
    assert {suspect.name for suspect in result.suspects} == {"normal.weight", "uniform.weight"}
    assert codes(result) == ["tensor-untrained"]


def test_a_norm_of_ones_is_noted(scan):
    moved = torch.ones(64).index_fill(0, torch.tensor(63), 1.01)
    result = scan({"norm.weight": torch.ones(64), "hidden_norm.weight": moved})
    assert [(s.name, s.untrained) for s in result.suspects] == [("norm.weight", "constant 1")]
    assert codes(result) == ["norm-untrained"]


def test_tap_norms_match_torch_and_show_a_dead_tap(scan):
    fc = trained(400, 600).bfloat16()
    fc[:, 200:400] = 0
    result = scan({"fc.weight": fc})
    expected = [part.double().norm().item() for part in fc.split(200, dim=1)]
    assert result.tap_norms == pytest.approx(expected, rel=1e-5)
    assert codes(result) == ["tap-unused"]


@pytest.mark.parametrize("block", [(400, 600), (1, 600), (128, 128)])
def test_fp8_tap_norms_apply_the_scales(scan, block):
    fc = noise(400, 600).to(torch.float8_e4m3fn)
    scale = noise(-(-400 // block[0]), -(-600 // block[1])).abs()
    spread = scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:400, :600]
    expected = [part.norm().item() for part in (fc.double() * spread).split(200, dim=1)]
    result = scan({"fc.weight": fc, "fc.weight_scale": scale})
    assert result.tap_norms == pytest.approx(expected, rel=1e-5)


def test_quantized_gguf_blocks_are_scanned(tmp_path):
    tensors = {"output.weight": (np.zeros((2, 64), np.float32), gguf.GGMLQuantizationType.Q8_0)}
    checkpoint = open_checkpoint(write_gguf(tmp_path / "draft.gguf", tensors))
    assert codes(scan_checkpoint(checkpoint, THREE_TAPS)) == ["tensor-all-zero"]


def test_a_type_that_cannot_be_read_is_not_passed_in_silence(scan):
    assert codes(scan({"w": torch.ones(2, dtype=torch.complex64)})) == ["tensor-not-scanned"]


def test_progress_ends_at_the_total(scan):
    calls = []
    scan({"a": noise(3), "b": noise(5)}, progress=lambda _, *call: calls.append(call))
    assert calls == [(12, 32), (32, 32)]


def test_rendering_keeps_names_plain(save):
    fc = trained(2, 6).index_fill(1, torch.tensor(0), np.nan)
    weights = {name: noise(*shape) for name, shape in drafter_shapes(hidden=2).items()}
    path = save(weights | {"[red]\x1b[2J": torch.zeros(2), "fc.weight": fc}).source
    shown = forge("inspect", path, "--scan").text
    assert "[red]\\x1b[2J" in shown
    assert "2 NaN" in shown
    assert "fc: not finite, " in shown
