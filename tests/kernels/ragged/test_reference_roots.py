"""The CPU's float32 Gram matrices, on both sides of where float64 takes over."""

import pytest
import torch
from planted import orthonormal, randn

from lora_spectra.kernels.backend import select_backend
from lora_spectra.kernels.ragged import Ragged
from lora_spectra.kernels.ragged import reference_roots as roots

BACKEND = select_backend(torch.device("cpu"), "torch")
BOUND = 2**-7


def sides(pairs):
    ups, downs = zip(*pairs, strict=True)
    return Ragged(ups), Ragged(downs, transposed=True), torch.ones(len(pairs), 1)


def spectra(*pairs):
    return BACKEND.product_svdvals(*sides(pairs)).s


def exact(up, down):
    return torch.linalg.svdvals(up.double() @ down.double())[: len(down)]


def least_eigenvalue(a):
    """As a share of the root of the mean squared one."""
    eigenvalues = torch.linalg.svdvals(a.double() / a.double().norm(dim=0)) ** 2
    return float(eigenvalues[-1] / eigenvalues.square().mean().sqrt())


def mixing(seed, rank, least, graded):
    """Unit columns with this least eigenvalue: one weak direction, or many."""
    powers = torch.linspace(0, 1, rank) if graded else (torch.arange(rank) == 0).float()
    turn, low, high = orthonormal(seed, rank, rank), -8.0, 0.0
    for _ in range(20):
        middle = (low + high) / 2
        mix = 10 ** (middle * powers.double())[:, None] * turn
        low, high = (middle, high) if least_eigenvalue(mix) < least else (low, middle)
    return mix


@pytest.fixture
def precise(monkeypatch):
    """The heights of the matrices that took float64."""
    heights, gram = [], roots._precise_gram
    monkeypatch.setattr(roots, "_precise_gram", lambda a, n: heights.append(len(a)) or gram(a, n))
    return heights


@pytest.mark.parametrize("graded", [False, True])
@pytest.mark.parametrize("least", [0.5, 1.02 * BOUND, 0.98 * BOUND, 1e-4])
@pytest.mark.parametrize(("rank", "height"), [(17, 200), (17, 5000), (40, 512), (99, 700)])
def test_either_side_of_the_bound(rank, height, least, graded, precise):
    mix = mixing(0, rank, least, graded)
    up, down = (orthonormal(1, height, rank) @ mix).float(), orthonormal(2, 300, rank).T
    for other, tolerance in ((down, 1e-6), (mix.inverse() @ down, 3e-5)):  # the second cancels
        precise.clear()
        s, to_u, to_v, _ = BACKEND.product_svd(*sides([(up, other.float())]))
        assert (height in precise) == (least < BOUND)
        want, dense = exact(up, other.float()), up.double() @ other.float().double()
        assert (s[0] - want).abs().max() <= tolerance * want[0]
        u, v = up.double() @ to_u[0].double(), other.float().double().T @ to_v[0].double()
        assert (u.T @ u - torch.eye(rank))[:, s[0] > 0.02 * s[0, 0]].abs().max() < 1e-4
        assert torch.linalg.matrix_norm(u * s[0] @ v.T - dense, 2) <= 3e-5 * want[0]


@pytest.mark.parametrize("least", [1.05 * BOUND, 3 * BOUND, 9 * BOUND])
@pytest.mark.parametrize("rank", [17, 32, 64])
def test_columns_that_share_a_direction_which_the_other_factor_cancels(rank, least):
    eigenvalues, turn = torch.linalg.eigh(1 - least + least * torch.eye(rank, dtype=torch.float64))
    mix = turn * eigenvalues.sqrt() @ turn.T
    up = (orthonormal(1, rank + 40, rank) @ mix).float()
    down = (mix.inverse() @ orthonormal(2, 300, rank).T).float()
    want = exact(up, down)
    assert (spectra((up, down))[0] - want).abs().max() <= 3e-5 * want[0]


@pytest.mark.parametrize("kind", ["one magnitude", "one huge row", "all positive", "fp8"])
def test_long_sums_that_round_one_way(kind, precise):
    x = randn(0, 30000, 20)
    up = {
        "one magnitude": 0.0137 * x.sign(),
        "one huge row": torch.cat([500 * x[:1], x[1:]]),
        "all positive": 1 + x.abs(),
        "fp8": x.to(torch.float8_e4m3fn).float(),
    }[kind]
    down = randn(1, 20, 60)
    want = exact(up, down)
    assert (spectra((up, down))[0] - want).abs().max() <= 2e-6 * want[0]
    assert not precise


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [1e-30, 1e-22, 1e-13, 1e13, 1e18, 1e30])
def test_factors_whose_squares_leave_float32(size):
    up, down = randn(0, 300, 24) * size, randn(1, 24, 280) / size
    torch.testing.assert_close(spectra((up, down))[0], exact(up, down).float(), rtol=2e-6, atol=0)


def test_null_components_are_found():
    up, down = randn(0, 600, 20).half(), randn(1, 20, 300).half()
    twice, nothing, hollow = spectra(
        (up.repeat(1, 2), down.repeat(2, 1)),
        (torch.cat([up, -up], 1), down.repeat(2, 1)),
        (torch.cat([up, 0 * up], 1), randn(2, 40, 300).half()),
    )
    assert [int(s.count_nonzero()) for s in (twice, nothing, hollow)] == [20, 0, 20]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("rank", [19, 32, 67])
def test_the_same_bits_beside_any_other_and_at_any_address(rank, dtype):
    up, down = randn(0, 601, rank).to(dtype), randn(1, rank, 333).to(dtype)
    shifted = [torch.cat([x[:1, 0], x.flatten()])[1:].view(x.shape) for x in (up, down)]
    singular, broken = (up[:, :1].repeat(1, rank), down), (up / 0, down)
    alone = BACKEND.product_svd(*sides([(up, down)]), keep=5)
    among = BACKEND.product_svd(*sides([singular, shifted, broken, (up, down)]), keep=5)
    assert all(torch.equal(a[0], b[i]) for a, b in zip(alone, among, strict=True) for i in (1, 3))
    assert among.s[2].isnan().all()


def test_autocast_costs_no_accuracy():
    up, down = randn(0, 600, 24), randn(1, 24, 300)
    with torch.autocast("cpu"):
        s = spectra((up, down))[0]
    torch.testing.assert_close(s, exact(up, down).float(), rtol=2e-6, atol=0)
