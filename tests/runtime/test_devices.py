import pytest
import torch

from dflash_forge.core.findings import ForgeError
from dflash_forge.targets.devices import GIB, Request, out_of_memory_advice


@pytest.mark.parametrize("spelling", ["0,1", "0, 1", " 1 0 ", "0,1,1,", [1, 0]])
def test_gpu_lists(spelling, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert Request.parse(gpus=spelling).gpus == (0, 1)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"gpus": "0,2"}, "gpu-not-found"),
        ({"device": "cuda:5"}, "gpu-not-found"),
        ({"gpus": ""}, "option-invalid"),
        ({"gpus": "-1"}, "option-invalid"),
        ({"gpus": "all"}, "option-invalid"),
        ({"gpus": "0", "device": "cpu"}, "option-invalid"),
        ({"device": "tpu"}, "option-invalid"),
        ({"dtype": "int4"}, "option-invalid"),
        ({"max_memory": "20"}, "option-invalid"),
    ],
)
def test_bad_requests(options, code, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(ForgeError) as refusal:
        Request.parse(**options)
    assert refusal.value.finding.code == code


def test_sizes():
    sizes = [Request.parse(max_memory=text).max_memory for text in ("1.5GiB", "20 mb", "2G")]
    assert sizes == [3 * GIB // 2, 20 * 10**6, 2 * 10**9]


def test_running_out_of_memory_is_advice():
    with pytest.raises(ForgeError, match="--max-memory"), out_of_memory_advice():
        torch.empty(1 << 58, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="something else"), out_of_memory_advice():
        raise RuntimeError("something else")
