import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lora_spectra.kernels.bake import add_product
from lora_spectra.kernels.bake.reference import Dither, Grid
from lora_spectra.kernels.bake.threads import map_on_cores
from lora_spectra.kernels.runtime import cards

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
DTYPES = [torch.float32, torch.float16, torch.bfloat16, E4M3, E5M2]


@pytest.fixture
def add(path, device, monkeypatch):
    if path != "torch" and device.type == "cpu":
        monkeypatch.setattr(cards, "override", cards.override._replace(fp8=True))

    def add(weight, up, down, dtype, spread=1.0):
        generator = torch.Generator().manual_seed(1)
        seeds = (torch.randint(-(2**31), 2**31, (n,), generator=generator) for n in weight.shape)
        dither = Dither(*((x | 1).int().to(device) for x in seeds), spread)
        out = weight.to(dtype, copy=True)
        source = out if weight.dtype == dtype else weight  # A bake overwrites it where it can.
        sums = add_product(source, up, down, out, dither, fused=path != "torch")
        return out.cpu().double(), sums

    return add


def wide(*tensors):
    return [x.cpu().double() for x in tensors]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1e-3, 1.0])
def test_each_value_is_a_neighbour_of_the_exact_sum_and_the_sums_are_true(add, randn, dtype, size):
    weight, up, down = randn(70, 90).to(dtype), size * randn(70, 19) / 4, randn(19, 90)
    up[5] = 0
    out, sums = add(weight, up, down, dtype)
    weight, up, down = wide(weight, up, down)
    change, grid = up @ down, Grid.of(dtype)
    exact = weight + change
    step = (exact.abs().log2().floor().exp2() * grid.epsilon).clamp(min=grid.least_step)
    miss, slack = out - exact, 2e-6 * size + 2e-7 * exact.abs()
    assert (miss.abs() < step + slack).all()
    assert (miss.abs() <= step / 2 + slack)[change.abs() > 1.8 * step].all()
    assert torch.equal(out[5], weight[5])
    energy = change.square().sum()
    wanted = torch.stack([energy, (miss * change).sum(), miss.square().sum()])
    torch.testing.assert_close(sums, wanted, rtol=1e-3, atol=1e-5 * float(energy))


@pytest.mark.parametrize(
    ("stored", "dtype", "spread", "size"),
    [
        (E4M3, E4M3, 1, 4e-3),
        (torch.bfloat16, torch.bfloat16, 1, 2e-4),
        (torch.bfloat16, E4M3, 1 / 16, 2e-3),
    ],
)
def test_a_change_far_under_one_step_survives(add, randn, stored, dtype, spread, size):
    weight = (1 + randn(320, 320).abs()).to(stored)
    up, down = size * randn(320, 4) / 2, randn(4, 320)
    out, _ = add(weight, up, down, dtype, spread)
    opposite, _ = add(weight, -up, down, dtype, spread)  # the base's own rounding cancels
    weight, change = wide(weight, up @ down)
    assert ((out - opposite) * change).sum() / (2 * change.square().sum()) == pytest.approx(
        1, abs=0.08
    )
    if stored == dtype:
        assert torch.equal((weight + change).to(dtype).double(), weight)


def test_the_noise_has_no_strong_component(add, randn):
    weight, up, down = torch.ones_like(randn(256, 256)).to(E4M3), randn(256, 1), randn(1, 256)
    up, down = 0.01 + 0 * up, 1 + 0 * down
    noise = add(weight, up, down, E4M3)[0] - 1.01
    assert torch.linalg.matrix_norm(noise, 2) < 1.1 * 2 * 16 * noise.std()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_too_large_a_sum_is_clamped_and_counted_and_nan_shows_in_the_sums(add, randn):
    ones = torch.ones_like(randn(2, 2))
    out, sums = add((440 * ones).to(E4M3), 50 * ones, ones, E4M3)
    assert (out == 448).all() and sums.tolist() == [4e4, -4e4, 4e4]
    for value in (torch.nan, torch.inf):
        assert not add(value * ones, ones, ones, torch.float16)[1].isfinite().all()


@pytest.fixture
def set_threads():
    usual = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(usual)


def test_the_number_of_threads_does_not_change_the_result(set_threads):
    weight, up, down = torch.randn(700, 1000).to(E4M3), torch.randn(700, 8), torch.randn(8, 1000)
    dither = Dither(*(torch.randint(2**31, (n,)).int() | 1 for n in weight.shape))
    results = []
    for count in (1, 3):
        set_threads(count)
        with torch.inference_mode():  # Other threads can write to `out` only in this mode.
            out = torch.empty_like(weight)
        sums = add_product(weight, up / 100, down, out, dither, fused=False)
        results.append((out.view(torch.uint8), sums))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_blocks_run_side_by_side_on_one_thread_each_and_torch_keeps_its_threads(set_threads):
    set_threads(4)
    together = threading.Barrier(4, timeout=60)

    def work(block):
        together.wait()
        return block, torch.get_num_threads()

    assert map_on_cores(work, range(8)) == [(block, 1) for block in range(8)]
    with ThreadPoolExecutor(1) as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 4
