import gguf
import pytest
import torch
from safetensors.torch import save_file

from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.search.taps.slots import read_slots
from dflash_forge.targets.facts import TargetFacts
from tests.support.models import DEPTH, HIDDEN, VOCABULARY, random_drafter

TARGET = TargetFacts("target", "local", HIDDEN, DEPTH, VOCABULARY)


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
    first, second = read_slots(open_checkpoint(path), TARGET)
    difference = torch.cat([first, second], dim=1) - drafter.fc.weight
    assert difference.norm() <= error * drafter.fc.weight.norm()
