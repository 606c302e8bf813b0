import numpy as np
import pytest
import torch
from scipy.special import softmax

from lora_spectra.kernels import l2_sinkhorn, mhc_sinkhorn


def by_the_contract(x, repeat=10, eps=1e-6):
    p = softmax(x.cpu().double().numpy(), -1) + eps
    for axis in [-2, *[-1, -2] * (repeat - 1)]:
        p /= p.sum(axis, keepdims=True) + eps
    return p


@pytest.mark.parametrize(
    "shape", [(4, 4), (70, 4, 4), (2, 3, 5, 3), (2, 128, 128), (1, 1), (130, 2)]
)
@pytest.mark.parametrize(("size", "repeat"), [(1, 10), (100, 10), (3, 1)])
def test_mhc(path, randn, shape, size, repeat):
    x = randn(*shape).clamp(-1, 1) * size
    np.testing.assert_allclose(mhc_sinkhorn(x, repeat).cpu(), by_the_contract(x, repeat), atol=1e-5)


def test_mhc_strided_half_and_empty(path, randn):
    x = randn(6, 5, 10, dtype=torch.float16)[::2, :, ::2].mT
    result = mhc_sinkhorn(x)
    assert result.dtype == torch.float16
    np.testing.assert_allclose(result.cpu(), by_the_contract(x), atol=1e-3)
    assert mhc_sinkhorn(x[:0]).shape == (0, 5, 5)


def test_mhc_gradient(path, randn):
    exact, weights = randn(2, 3, 3, dtype=torch.float64).requires_grad_(), randn(2, 3, 3)
    assert torch.autograd.gradcheck(mhc_sinkhorn, exact)
    x = exact.detach().float().requires_grad_()
    got, expected = torch.autograd.grad(
        ((mhc_sinkhorn(x) + mhc_sinkhorn(exact)) * weights).sum(), (x, exact)
    )
    torch.testing.assert_close(got, expected.float())


@pytest.mark.parametrize(
    "shape", [pytest.param((300, 128), marks=pytest.mark.interpreted), (101, 7), (5, 33), (1, 1)]
)
def test_l2_balances_rows_and_columns(path, randn, shape):
    m, n = shape
    matrix = (randn(m, 2 * n) * randn(m, 1).exp() * randn(2 * n).exp())[:, :n]
    balanced, rows, columns = l2_sinkhorn(matrix, iters=30)
    torch.testing.assert_close(balanced, n**0.5 * rows[:, None] * matrix * columns)
    np.testing.assert_allclose(balanced.norm(dim=1).cpu(), n**0.5, rtol=1e-5)
    np.testing.assert_allclose(balanced.norm(dim=0).cpu(), m**0.5, rtol=1e-3)
    # Once balanced, the scales stay where they are.
    torch.testing.assert_close(l2_sinkhorn(matrix, iters=31)[2], columns, rtol=1e-3, atol=0)


def test_l2_takes_exactly_its_rounds(path, randn):
    matrix = randn(40, 5)
    x = matrix.cpu().double().numpy()
    for _ in range(2):
        x /= np.linalg.norm(x, axis=1, keepdims=True)
        x /= np.linalg.norm(x, axis=0)
    expected = 3 * x / np.linalg.norm(x, axis=1, keepdims=True)
    np.testing.assert_allclose(l2_sinkhorn(matrix, 2, alpha=3)[0].cpu(), expected, atol=1e-5)


def test_l2_zero_lines_half_and_empty(path, randn):
    matrix = randn(20, 6, dtype=torch.float16)
    matrix[3] = matrix[:, 2] = 0
    balanced, rows, columns = l2_sinkhorn(matrix, alpha=1)
    assert (balanced.dtype, rows.dtype) == (torch.float16, torch.float32)
    assert rows.isfinite().all()
    assert columns.isfinite().all()
    np.testing.assert_allclose(balanced.float().norm(dim=1).cpu(), np.arange(20) != 3, atol=2e-3)
    assert [x.shape for x in l2_sinkhorn(matrix[:0])] == [(0, 6), (0,), (6,)]


def test_wrong_calls():
    for call, words in [
        (lambda: mhc_sinkhorn(torch.ones(4)), "m, n"),
        (lambda: mhc_sinkhorn(torch.ones(4, 4), repeat=0), "at least 1"),
        (lambda: mhc_sinkhorn(torch.ones(4, 4), eps=-1), "at least 0"),
        (lambda: mhc_sinkhorn(torch.ones(4, 4).int()), "float32"),
        (lambda: l2_sinkhorn(torch.ones(2, 4, 4)), "rows, columns"),
        (lambda: l2_sinkhorn(torch.ones(4, 4), iters=-1), "at least 0"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
