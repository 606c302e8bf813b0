import time
from functools import cache
from random import Random
from threading import Event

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
    (there,) = transfer.packed([batch], device)
    assert_same(there, batch)
    assert_same(there.over(torch.cat(list(transfer.fetch(there.buffer)))), batch)


@pytest.mark.parametrize("seed", range(5))
def test_neighbours_travel_together_and_arrive_aligned(seed, device, monkeypatch):
    """As in a file: the two sides take turns, with alphas between them."""
    random, memory, at, sides = Random(seed), planted.randn(seed, 20000).half(), 1, ([], [])
    for i in range(30):
        m, n = random.randint(0, 40), random.randint(1, 9)
        sides[i % 2].append(memory[at : at + m * n].view(m, n))
        at += m * n + (500 if i == 20 else random.randint(0, 3))
    sides[0].append(sides[1][3])  # tied weights
    for side in sides:
        random.shuffle(side)
    batches, pieces, gather = (
        [Ragged(sides[0]), Ragged(sides[1], transposed=True)],
        [],
        transfer.gather,
    )
    monkeypatch.setattr(transfer, "gather", lambda *x: (pieces.append(len(x[1])), gather(*x)))
    for got, want in zip(transfer.packed(batches, device), batches, strict=True):
        assert_same(got, want)
        assert not ((got.addresses - got.buffer.data_ptr()) % 64).any()
    assert pieces[0] <= 4


def test_no_thread_goes_on_after_an_error(monkeypatch):
    monkeypatch.setattr(transfer, "_BLOCK_BYTES", 16)
    monkeypatch.setattr(transfer, "_THREADS", 2)
    monkeypatch.setattr(transfer, "_threads", cache(transfer._threads.__wrapped__))
    begun, ended = Event(), []

    def write(block, start):
        if not start:
            assert begun.wait(10)
            raise MemoryError
        begun.set()
        time.sleep(0.1)
        ended.append(start)

    with pytest.raises(MemoryError):
        transfer.fill(torch.empty(32, dtype=torch.uint8), write)
    assert ended == [16]


def test_there_and_back_in_and_out_of_inference_mode(batch, device):
    large = Ragged([planted.randn(i, 3000, 1000).to(batch.dtype) for i in range(7)])
    device = torch.empty(0, device=device).device
    for x, inference in ((large, True), (batch, False)):
        with torch.inference_mode(inference):
            (there,) = transfer.upload([x], device)
            assert there.device == device
            assert_same(transfer.download(there, x.device), x)


def test_reading_ahead_keeps_the_order_stays_one_ahead_and_passes_errors_on(device):
    started = {key: Event() for key in "abcd"}

    def read(key):
        started[key].set()
        return {"a": 1, "b": 2, "d": 4}[key]

    results = transfer.read_ahead(read, "abcd", device)
    assert next(results) == 1 and started["b"].wait(10) and not started["c"].is_set()
    assert next(results) == 2
    with pytest.raises(KeyError, match="c"):
        next(results)
    assert [*transfer.read_ahead(read, "bd", device)] == [2, 4]
    assert not [*transfer.read_ahead(read, "", device)]
