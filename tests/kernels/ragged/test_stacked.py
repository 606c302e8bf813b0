"""What only the stacked back end has. `test_backend.py` holds it to the interface."""

import pytest
import torch
from matrices import families, svd_errors
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from lora_spectra.kernels.backend import select_backend
from lora_spectra.kernels.ragged import Ragged, reference_roots
from lora_spectra.kernels.ragged.stacked import StackedBackend, roots, stacking

BACKEND = StackedBackend("torch")


class Calls(TorchDispatchMode):
    """Counts torch's operations, and notes the largest float64 result."""

    count = most_float64 = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.count += 1
        if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            self.most_float64 = max(self.most_float64, result.numel())
        return result


@pytest.fixture
def done_alone(monkeypatch):
    """The heights of the matrices whose roots took float64."""
    heights, root = [], reference_roots.root
    monkeypatch.setattr(reference_roots, "root", lambda x: heights.extend(x.heights) or root(x))
    return heights


def sides(pairs):
    ups, downs = zip(*pairs, strict=True)
    return Ragged(ups), Ragged(downs, transposed=True), ups[0].new_ones(len(ups), 1).float()


def test_only_cuda_takes_it():
    chosen = (select_backend(torch.device(name), "torch") for name in ("cuda", "cpu", "mps"))
    assert [x == BACKEND for x in chosen] == [True, False, False]


@pytest.mark.parametrize(("m", "n"), [(40, 6), (700, 32), (137, 128)])
def test_roots_of_hard_matrices(device, m, n):
    named = {name: a.float() for name, a in families(m, n).items()}
    found = roots.root(Ragged([a.to(device) for a in named.values()])).cpu().double()
    for (name, a), root in zip(named.items(), found, strict=True):
        lengths = a.double().norm(dim=0).clamp_min(1e-300)
        got, want = (torch.linalg.svdvals(x / lengths) for x in (root.T, a.double()))
        assert (got - want).abs().max() <= 3e-6 * want[0], name


def test_only_unusual_matrices_are_done_alone(randn, done_alone):
    steep = families(304, 32)["condition 10000"].to(randn(1))
    usual = [randn(300, 32), 0 * randn(301, 32), randn(302, 5), randn(303, 16).repeat(1, 2), steep]
    roots.root(Ragged([*usual, 1e-30 * randn(50, 32), 1e20 * randn(51, 32)]))
    assert done_alone == [50, 51]


def test_a_column_along_the_small_difference_of_two_others_is_done_alone(randn, done_alone):
    a, b = randn(2, 60, 1)
    roots.root(Ragged([torch.cat([a, a + 2e-3 * b, b], 1)]))
    assert done_alone == [60]


@pytest.mark.parametrize(("r", "live"), [(8, 7), (33, 14)])
def test_the_shift_makes_no_component_of_dependent_columns(randn, r, live):
    decay = torch.logspace(0, -2, live).to(randn(1))
    ups = ((randn(40, 70, live) * decay).double() @ randn(40, live, r).double()).float()
    pairs = [(up, torch.eye(r).to(up)) for up in ups]
    assert BACKEND.product_svdvals(*sides(pairs)).s.count_nonzero(1).tolist() == [live] * 40


def test_long_sums_that_round_one_way(randn):
    x = 0.0137 * randn(30000, 20).sign()
    exact = x.double().T @ x.double()
    assert (BACKEND.cross(Ragged([x]), Ragged([x]))[0] - exact).abs().max() <= 4e-6 * exact.max()


@pytest.mark.parametrize(("m", "n"), [(9, 1), (8, 8), (40, 40), (200, 64)])
def test_svd_of_hard_matrices(device, m, n):
    a = torch.stack(list(families(m, n).values())).to(device, torch.float32)
    u, s, vh = BACKEND.svd(torch.cat([a, a[1:2] / 0]))
    assert all(x[-1].isnan().all() for x in (u, s, vh))
    assert (s[:-1].diff() <= 0).all()
    for name, errors in svd_errors(a, u[:-1], s[:-1], vh[:-1]).items():
        assert errors.max() <= 2e-6, name


def test_another_solver_takes_over_from_one_that_fails(randn, monkeypatch):
    def refuse(*_, **__):
        raise torch.linalg.LinAlgError("failed to converge")

    a = randn(3, 50, 40)
    monkeypatch.setattr(torch.linalg, "svd", refuse)
    assert all(errors.max() <= 2e-6 for errors in svd_errors(a, *BACKEND.svd(a)).values())


@pytest.mark.parametrize("most", [2**26, 2000])
@pytest.mark.parametrize("transposed", [False, True])
def test_uneven_widths_in_one_stack(randn, monkeypatch, transposed, most):
    def ragged(matrices):
        return Ragged([x.T if transposed else x for x in matrices], transposed=transposed)

    monkeypatch.setattr(stacking, "_MOST_VALUES", most)
    heights, kept = (70, 70, 70, 70, 301, 301), (4, 0, 2, 4, 1, 3)
    xs, ys = (
        [randn(m, n).half() for m, n in zip(heights, widths, strict=True)]
        for widths in ((3, 0, 5, 2, 4, 4), (2, 6, 1, 7, 1, 3))
    )
    joined, maps = BACKEND.join([ragged(xs), ragged(ys)], 12), randn(6, 12, 4)
    crosses, products = BACKEND.cross(ragged(xs), joined), BACKEND.multiply(joined, maps, kept)
    for i, (x, y) in enumerate(zip(xs, ys, strict=True)):
        both, padded = torch.cat([x, y], 1).double(), torch.zeros_like(crosses[i])
        padded[: x.shape[1], : both.shape[1]] = x.double().T @ both
        assert torch.equal(joined.tall()[i].double(), both)
        assert_close(crosses[i], padded, atol=3e-5, rtol=1e-5)
        product = both @ maps[i, : both.shape[1], : kept[i]].double()
        assert_close(products.tall()[i], product.float())


def test_no_call_for_each_matrix_and_no_float64_but_in_the_cores(randn):
    counts = []
    for layers in (6, 6, 24):  # the first fills caches
        pairs = [(randn(3000, 5 + i % 3), randn(5 + i % 3, 2000)) for i in range(layers)]
        left, right, scale = sides(pairs)
        with Calls() as calls:
            BACKEND.multiply(left, BACKEND.product_svd(left, right, scale).to_u, left.widths)
        counts.append(calls.count)
    assert counts[1] == counts[2]
    assert 0 < calls.most_float64 <= 24 * 7 * 7


def test_autocast_costs_no_accuracy(randn, device):
    pairs = [(randn(600, r).half(), randn(r, 300).half()) for r in (24, 20)]
    left, right, scale = sides(pairs)
    with torch.autocast(device.type, torch.bfloat16):
        s, to_u, to_v, _ = BACKEND.product_svd(left, right, scale)
        u, v = BACKEND.multiply(left, to_u), BACKEND.multiply(right, to_v)
    for i, (up, down) in enumerate(pairs):
        dense = up.double() @ down.double()
        assert (u.tensors[i] * s[i] @ v.tensors[i] - dense).norm() <= 2e-6 * dense.norm()
