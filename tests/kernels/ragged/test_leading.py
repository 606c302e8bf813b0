import pytest
import torch

pytest.importorskip("triton")
from lora_spectra.kernels.ragged.fused import leading

GPU = torch.cuda.is_available()
N, COUNT, BLOCK = (384, 32, 64) if GPU else (12, 2, 4)
fused_variants = pytest.mark.parametrize("variant", ["triton", "triton, all fp32"], indirect=True)


def spectra():
    place = torch.arange(1, N + 1, dtype=torch.float64)
    return {
        "falling": 1 / place,
        "too flat to converge": 1 - 0.1 * place / N,
        "of a low rank": (place < COUNT) / place,
        "two plateaus": torch.where(place <= COUNT // 2, 1, 0.9),
        "falling slowly": place**-0.3,
        "steep": 0.1 ** (place * 6 / COUNT),
        "one far ahead": torch.where(place == 1, 1, 1e-4 / place.sqrt()),
        "all equal": place**0,
        "zero": 0 * place,
        "tiny": 1e-25 / place,
        "huge": 1e25 / place,
    }


def matrices(randn, values):
    left, right = torch.linalg.qr(randn(2, len(values), N, N, dtype=torch.float64)).Q
    return (left * values.to(left)[:, None] @ right).float()


def decompose(a):
    return leading.leading_svd(a, COUNT, BLOCK)


@fused_variants
@pytest.mark.interpreted
def test_against_float64_whatever_the_spectrum(variant, randn):
    named = dict(list(spectra().items())[: None if GPU else 3])
    a = matrices(randn, torch.stack(list(named.values())))
    results = (x.cpu().double() for x in (a, *decompose(a)))
    for name, matrix, u, s, vh in zip(named, *results, strict=True):
        exact, rest = torch.linalg.svdvals(matrix), s[COUNT:].norm()
        u, s, vh, most = u[:, :COUNT], s[:COUNT], vh[:COUNT], 3e-5 * exact[0]
        assert (s - exact[:COUNT]).abs().max() <= most, name
        assert (matrix @ vh.T - u * s).norm(dim=0).max() <= most, name
        assert abs(rest - (matrix - u * s @ vh).norm()) <= most, name
        assert abs(rest - exact[COUNT:].norm()) <= most, name
        for basis in (u, vh.T):
            assert (basis.T @ basis - torch.eye(COUNT)).abs().max() <= 1e-4, name


@pytest.mark.skipif(not GPU, reason="needs a GPU: the interpreter would take minutes")
@fused_variants
def test_only_a_flat_spectrum_takes_the_whole_svd_and_no_matrix_changes_another(
    variant, randn, monkeypatch
):
    a = matrices(randn, torch.stack(list(spectra().values())[:3]))
    a = torch.cat([a, a[:1] * torch.nan])
    shapes, svd = [], leading.svd
    monkeypatch.setattr(leading, "svd", lambda x, **how: shapes.append(x.shape) or svd(x, **how))
    together = decompose(a)
    assert [batch for batch, _, n in shapes if n == N] == [2]
    assert together[1][3].isnan().all()
    for i in range(3):
        for alone, among in zip(decompose(a[i : i + 1]), together, strict=True):
            assert torch.equal(alone[0], among[i])
