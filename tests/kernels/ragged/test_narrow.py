import pytest
import torch

from lora_spectra.kernels.backend import select_backend
from lora_spectra.kernels.ragged import Ragged, narrow

BACKEND = select_backend(torch.device("cpu"), width=narrow.MOST_WIDTH)


@pytest.fixture(scope="session")
def device():
    return torch.device("cpu")


def decompose(pairs, width):
    ups, downs = zip(*pairs, strict=True)
    left, right = Ragged(ups, width=width), Ragged(downs, width=width, transposed=True)
    s, to_u, to_v, _ = BACKEND.product_svd(left, right, torch.ones(len(pairs), 1))
    sides = BACKEND.multiply(left, to_u).tensors, BACKEND.multiply(right, to_v).tensors
    return list(zip(s, *sides, strict=True))


@pytest.mark.parametrize("rank", [1, 3, 8])
def test_each_layer_of_a_stack_is_right_and_has_the_bits_that_it_has_alone(
    randn, rank, monkeypatch
):
    monkeypatch.setattr(narrow, "_MOST_VALUES", 100 * rank)
    shapes = [(33, 21)] * 7 + [(2, 21), (40, 7), (40, 7)]
    pairs = [(randn(m, rank), randn(rank, n)) for m, n in shapes]
    up, down = pairs[0]
    graded = torch.logspace(0, -6, rank) * torch.linalg.qr(randn(rank, rank)).Q
    pairs[1:5] = (0 * up, down), (up @ graded.T, down), (up[:, :1], down[:1]), (up[:, :0], down[:0])
    assert isinstance(BACKEND, narrow.NarrowBackend)
    for (up, down), found in zip(pairs, decompose(pairs, rank), strict=True):
        (s, u, vt), dense = found, up.double() @ down.double()
        exact = torch.linalg.svdvals(dense)[:rank]
        assert (s[: len(exact)] - exact).abs().max() <= 2e-6 * exact[0]
        assert torch.linalg.matrix_norm(u * s @ vt - dense, 2) <= 1e-5 * exact[0]
        assert all(map(torch.equal, found, decompose([(up, down)], rank)[0]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_layer_that_is_not_finite_leaves_its_neighbours_alone(randn, value):
    pairs = [(randn(9, 3), randn(3, 8)) for _ in range(3)]
    wanted = decompose(pairs, 3)
    pairs[1][0][4, 1] = value
    found = decompose(pairs, 3)
    assert found[1][0].isnan().all()
    assert all(all(map(torch.equal, found[i], wanted[i])) for i in (0, 2))
