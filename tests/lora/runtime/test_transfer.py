from types import SimpleNamespace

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


def test_tensors_may_span_several_slots(batch, monkeypatch):
    event = SimpleNamespace(record=lambda: None, synchronize=lambda: None)
    slots = [(torch.empty(256, dtype=torch.uint8), event) for _ in range(2)]
    monkeypatch.setattr(transfer, "_SLOT_BYTES", 256)
    monkeypatch.setattr(transfer, "_slots", lambda device: slots)
    there, back = (transfer._room_for(batch, batch.device) for _ in range(2))
    transfer._pack(batch.tensors, there)
    transfer._drain(there.buffer, back.buffer)
    assert_same(back, batch)


def test_there_and_back_in_and_out_of_inference_mode(batch, device):
    large = Ragged([planted.randn(i, 3000, 1000).to(batch.dtype) for i in range(7)])
    device = torch.empty(0, device=device).device
    for x, inference in ((large, True), (batch, False)):
        with torch.inference_mode(inference):
            there = transfer.upload(x, device)
            assert there.device == device
            assert_same(transfer.download(there, x.device), x)
