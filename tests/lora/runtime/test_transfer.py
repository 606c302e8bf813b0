import planted
import pytest
import torch

from lora_spectra.kernels.ragged import Ragged
from lora_spectra.lora.runtime import transfer

SHAPES = [(3, 5), (200, 7), (4, 0), (1, 1), (64, 8), (33, 3)]


@pytest.fixture(params=[torch.float16, torch.float32])
def batch(request):
    return Ragged([planted.randn(i, *shape).to(request.param) for i, shape in enumerate(SHAPES)])


def assert_same(got, want):
    assert all(torch.equal(a.cpu(), b) for a, b in zip(got.tensors, want.tensors, strict=True))


def test_tensors_may_span_several_blocks(batch, device, monkeypatch):
    monkeypatch.setattr(transfer, "_BLOCK_BYTES", 256)
    there = transfer.packed(batch, device)
    assert_same(there, batch)
    assert_same(there.over(torch.cat(list(transfer.fetch(there.buffer)))), batch)


def test_there_and_back_in_and_out_of_inference_mode(batch, device):
    large = Ragged([planted.randn(i, 3000, 1000).to(batch.dtype) for i in range(7)])
    device = torch.empty(0, device=device).device
    for x, inference in ((large, True), (batch, False)):
        with torch.inference_mode(inference):
            there = transfer.upload(x, device)
            assert there.device == device
            assert_same(transfer.download(there, x.device), x)
