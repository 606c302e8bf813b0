import pytest
import torch

from lora_spectra.kernels import newton_schulz_invsqrt


def positive(randn, n, condition, scale=1.0):
    """(G, G^-½) in float64."""
    q = torch.linalg.qr(randn(n, n, dtype=torch.float64)).Q
    values = scale * condition ** -torch.linspace(0, 1, n).to(q)
    return q * values @ q.T, q * values.rsqrt() @ q.T


@pytest.mark.parametrize("n", [1, 5, 24, 64, pytest.param(70, marks=pytest.mark.interpreted)])
@pytest.mark.parametrize(("condition", "scale"), [(1, 1), (30, 1e-20), (1e3, 1e20), (1e4, 1)])
def test_ten_steps_reach_rounding(path, randn, n, condition, scale):
    g, exact = positive(randn, n, condition, scale)
    error = (newton_schulz_invsqrt(g.float()) - exact).norm() / exact.norm()
    assert error < 3e-6 + 1e-7 * condition  # the second term is G's own rounding


def test_more_steps_reach_further(path, randn):
    g, exact = positive(randn, 8, 1e8)
    torch.testing.assert_close(newton_schulz_invsqrt(g, 20), exact, rtol=0, atol=1e-7 * 1e4)


def test_gradcheck_with_and_without_repeated_eigenvalues(randn):
    for condition in (1, 10):
        g = positive(randn, 4, condition)[0].requires_grad_()
        assert torch.autograd.gradcheck(newton_schulz_invsqrt, g)


def test_shapes_and_dtypes(path, device):
    g = 4 * torch.eye(3, device=device, dtype=torch.float16).expand(2, 1, 3, 3)
    assert torch.equal(newton_schulz_invsqrt(g), g / 8)
    assert newton_schulz_invsqrt(g[:0]).shape == (0, 1, 3, 3)
    with pytest.raises(ValueError, match="n, n"):
        newton_schulz_invsqrt(g[..., :2])
