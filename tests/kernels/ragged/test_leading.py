import pytest
import torch

from lora_spectra.kernels.backend import select_backend
from lora_spectra.kernels.ragged import leading

GPU = torch.cuda.is_available()
VARIANTS = ["stacked", "triton", "triton, all fp32"]
every_variant = pytest.mark.parametrize("variant", VARIANTS, indirect=True)


def spectra(n, count):
    place = torch.arange(1, n + 1, dtype=torch.float64)
    return {
        "falling": 1 / place,
        "too flat to converge": 1 - 0.1 * place / n,
        "of a low rank": (place < count) / place,
        "zero": 0 * place,
        "tiny": 1e-25 / place,
        "huge": 1e25 / place,
        "two plateaus": torch.where(place <= count // 2, 1, 0.9),
        "falling slowly": place**-0.3,
        "steep": 0.1 ** (place * 6 / count),
        "one far ahead": torch.where(place == 1, 1, 1e-4 / place.sqrt()),
        "all equal": place**0,
    }


def matrices(randn, values):
    values = torch.stack(list(values))
    left, right = torch.linalg.qr(randn(2, *values.shape, values.shape[1], dtype=torch.float64)).Q
    return (left * values.to(left)[:, None] @ right).float()


@every_variant
@pytest.mark.interpreted
def test_against_float64_whatever_the_spectrum(variant, randn, device):
    is_interpreted = variant != "stacked" and not GPU
    n, count, block = (12, 2, 4) if is_interpreted else (384, 32, 64) if GPU else (192, 16, 64)
    named = dict(list(spectra(n, count).items())[: 3 if is_interpreted else None])
    a = matrices(randn, named.values())
    found = leading.leading_svd(select_backend(device).leading_steps(), a, count, block)
    for name, matrix, u, values, vh in zip(
        named, *(x.cpu().double() for x in (a, *found)), strict=True
    ):
        exact, (s, rest) = torch.linalg.svdvals(matrix), values.split(count)
        # Only `stacked` leaves the vectors of a null space zero.
        most, live = 3e-5 * exact[0], (s > 1e-6 * s[0]) | (variant != "stacked")
        assert (s - exact[:count]).abs().max() <= most, name
        assert (matrix @ vh.T - u * s).norm(dim=0).max() <= most, name
        assert (matrix.T @ u - vh.T * s).norm(dim=0).max() <= most, name
        assert abs(rest - (matrix - u * s @ vh).norm()) <= most, name
        assert abs(rest - exact[count:].norm()) <= most, name
        for basis in (u[:, live], vh.T[:, live]):
            assert ((basis.T @ basis - torch.eye(basis.shape[1])).abs() <= 1e-4).all(), name


@every_variant
def test_which_spectra_take_the_whole_svd_and_that_no_matrix_changes_another(
    variant, randn, device
):
    if variant != "stacked" and not GPU:
        pytest.skip("needs a GPU: the interpreter would take minutes")
    a = matrices(randn, list(spectra(384, 32).values())[:6])
    a, wholes, steps = torch.cat([a, a[:1] * torch.nan]), [], select_backend(device).leading_steps()
    noting = steps._replace(whole_svd=lambda x, k: wholes.append(len(x)) or steps.whole_svd(x, k))
    together = leading.leading_svd(noting, a, 32, 64)
    assert wholes == [3]  # too flat, of a low rank, and not finite
    assert together[1].isnan().all(1).tolist() == [False] * 6 + [True]
    for i in range(0 if variant == "stacked" else 3):  # `stacked` promises no bits
        for alone, among in zip(
            leading.leading_svd(steps, a[i : i + 1], 32, 64), together, strict=True
        ):
            assert torch.equal(alone[0], among[i])
