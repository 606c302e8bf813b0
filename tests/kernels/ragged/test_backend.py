import pytest
import torch
from torch.nn.functional import pad
from torch.testing import assert_close

from lora_spectra.kernels.backend import select_backend
from lora_spectra.kernels.ragged import Ragged

GPU = torch.cuda.is_available()
PATHS = ["stacked", "triton"] if GPU else ["torch", "stacked", "triton"]
every_path = pytest.mark.parametrize("path", PATHS, indirect=True)
every_variant = pytest.mark.parametrize("variant", [*PATHS, "triton, all fp32"], indirect=True)


def decompose(device, pairs, keep=None):
    """(s, U, Vᵀ) of each 2 · up @ down."""
    backend = select_backend(device)
    width = backend.bucket(max(len(down) for _, down in pairs))
    ups, downs = zip(*pairs, strict=True)
    left, right = Ragged(ups, width=width), Ragged(downs, width=width, transposed=True)
    scale = torch.full((len(pairs), 1), 2.0, device=device)
    s, to_u, to_v, size = backend.product_svd(left, right, scale, keep)
    for a, b, weights, found in zip(left.tall(), right.tall(), scale, size, strict=True):
        terms = a.double().norm(dim=0) * b.double().norm(dim=0) * weights[: a.shape[1]]
        if terms.isfinite().all():
            assert float(found) == pytest.approx(float(terms.norm()), rel=1e-4, abs=0)
    sides = backend.multiply(left, to_u).tensors, backend.multiply(right, to_v).tensors
    return list(zip(s, *sides, strict=True))


def awkward_layers(randn, r):
    up, down, turn = randn(r + 9, r), randn(r, r + 30), torch.linalg.qr(randn(r, r)).Q
    graded = torch.logspace(0, -6, r).to(up)
    return {
        "plain": (up, down),
        "zero": (0 * up, down),
        "condition 1e6": (up * graded @ turn, down),
        "lopsided": (up * graded * 1e-6, down / graded[:, None]),
        "twice the same": (up[:, :2].repeat(1, r // 2), down[:2].repeat(r // 2, 1)),
        "wider than the layer": (up[:3], down),
        "lower rank": (up[:, :1], down[:1]),
        "half rank": (up[:, : r // 2] @ turn[: r // 2], down),
        "squares that vanish": (up * 1e-20, down),
        "no rank": (up[:, :0], down[:0]),
    }


@pytest.mark.parametrize("r", [6, 32, 96, 128, 384, 768] if GPU else [6])
@pytest.mark.interpreted
@every_variant
def test_product_svd_against_dense_float64(variant, randn, device, r):
    layers = awkward_layers(randn, r)
    for name, (s, u, vt) in zip(layers, decompose(device, list(layers.values())), strict=True):
        up, down = (x.cpu().double() for x in layers[name])
        dense, s, u, vt = 2 * up @ down, s.cpu().double(), u.cpu().double(), vt.cpu().double()
        exact = torch.linalg.svdvals(dense)
        k = min(len(s), len(exact))
        assert (s[:k] - exact[:k]).abs().max() <= 3e-5 * exact[0], name
        assert (s[k:] == 0).all(), name
        assert torch.linalg.matrix_norm(u * s @ vt - dense, 2) <= 3e-5 * exact[0], name
        strong = u[:, s > 0.02 * s[0]]
        assert_close(strong.T @ strong, torch.eye(strong.shape[1]).double(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("r", "keep"), [(64, 8), (192, 16), (384, 32)] if GPU else [(18, 2)])
@pytest.mark.interpreted
@every_path
def test_the_first_components_and_the_norm_of_the_rest(path, randn, device, r, keep):
    layers = awkward_layers(randn, r)
    if not GPU:
        layers = {name: layers[name] for name in ("plain", "twice the same")}
    found = decompose(device, list(layers.values()), keep)
    for name, (s, u, vt) in zip(layers, found, strict=True):
        up, down = (x.cpu().double() for x in layers[name])
        dense, s, u, vt = 2 * up @ down, s.cpu().double(), u.cpu().double(), vt.cpu().double()
        k = len(s) - 1
        exact = pad(torch.linalg.svdvals(dense), (0, k))
        assert keep <= k < r
        assert (s[:k] - exact[:k]).abs().max() <= 3e-5 * exact[0], name
        lost = (dense - u * s[:k] @ vt).norm()
        assert max(abs(s[k] - lost), lost - exact[k:].norm()) <= 3e-5 * exact[0], name
        assert (s[k] == 0) == (exact[k] <= 1e-12 * exact[0]), name


@pytest.mark.interpreted
@every_variant
def test_a_difference_of_equals_is_exactly_zero(variant, randn, device):
    up, down = randn(20, 3), randn(3, 30)
    [(s, u, _)] = decompose(device, [(torch.cat([up, -up], 1), down.repeat(2, 1))])
    assert not s.any()
    assert not u.any()


@every_path
def test_signs_follow_from_the_product_alone(path, randn, device):
    up, down, gauge = randn(20, 4), randn(4, 30), randn(4, 4)
    first, second = decompose(device, [(up, down), (up @ gauge, gauge.inverse() @ down)])
    assert_close(first, second, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("r", [8, 32, 128, 192] if GPU else [8])
@pytest.mark.interpreted
@every_variant
def test_the_same_bits_in_any_batch_and_at_any_address(variant, randn, device, r):
    pairs = [(randn(m, r).half(), randn(r, n).half()) for m, n in ((40, 64), (2 * r + 5, 33))]
    alone = decompose(device, pairs[:1], 16)[0]
    shifted = [torch.cat([x[:1, 0], x.flatten()])[1:].view(x.shape) for x in pairs[0]]
    among = decompose(device, [pairs[1], shifted], 16)[1]
    if variant == "stacked":  # it promises the same result only to rounding
        assert_close(among, alone, atol=1e-4, rtol=1e-5)
    else:
        assert all(map(torch.equal, alone, among))


@pytest.mark.parametrize(
    ("r", "count", "dtype"),
    [
        (32, 3, torch.float16),
        (64, 5, torch.bfloat16),
        (128, 3, torch.float16),
        (96, 2, torch.float32),
    ]
    if GPU
    else [(32, 2, torch.float16)],
)
@pytest.mark.interpreted
@every_variant
def test_parts_side_by_side_give_the_bits_of_their_copy(variant, randn, device, r, count, dtype):
    if variant not in ("triton", "stacked") and not GPU:
        pytest.skip("needs a GPU")
    backend, heights = select_backend(device), (600, 40, 1024) if GPU else (8,)
    width = backend.bucket(count * r)
    ups = [Ragged([randn(m, r, dtype=dtype) for m in heights]) for _ in range(count)]
    downs = [Ragged([x.T for x in part.tensors], transposed=True) for part in ups[::-1]]
    scale, results = randn(len(heights), width), []
    for join in (backend.join, backend.side_by_side):
        left, right = join(ups, width), join(downs, width)
        s, to_u, to_v, _ = backend.product_svd(left, right, scale, 8)
        results.append(
            [s, *backend.multiply(left, to_u).tensors, *backend.multiply(right, to_v).tensors]
        )
    assert hasattr(left, "buffer") == (variant == "stacked" or r == 96)  # the others are not copied
    assert results[0][0][:, 0].all()
    assert all(map(torch.equal, *results))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.interpreted
@every_variant
def test_values_alone_and_a_layer_that_is_not_finite(variant, randn, device):
    ups, downs = [randn(9, 3) for _ in range(3)], [randn(3, 8) for _ in range(3)]
    ups[0][4, 1], downs[2][0, 0] = torch.nan, torch.inf
    left, right = Ragged(ups), Ragged(downs, transposed=True)
    s = select_backend(device).product_svdvals(left, right, torch.ones(3, 1, device=device)).s
    assert s[::2].isnan().all()
    assert_close(s[1], torch.linalg.svdvals(ups[1].double() @ downs[1].double())[:3].float())


@pytest.mark.parametrize("transposed", [False, True])
@every_path
def test_join_cross_and_multiply(path, randn, device, transposed):
    def ragged(matrices):
        return Ragged([x.T if transposed else x for x in matrices], transposed=transposed)

    backend = select_backend(device)
    xs, ys = [randn(70, 3).half(), randn(9, 0).half()], [randn(70, 34), randn(9, 5)]
    joined = backend.join([ragged(xs), ragged(ys)], 40)
    maps = randn(2, 40, 6)
    crosses, products = (
        backend.cross(ragged(xs), joined),
        backend.multiply(joined, maps, [6, 2]).tall(),
    )
    for i, (x, y, kept) in enumerate(zip(xs, ys, (6, 2), strict=True)):
        both = torch.cat([x, y], 1).double()
        assert torch.equal(joined.tall()[i], both.float())
        padded = torch.zeros_like(crosses[i])
        padded[: x.shape[1], : both.shape[1]] = x.double().T @ both
        assert_close(crosses[i], padded, atol=3e-5, rtol=1e-5)
        assert_close(products[i], (both @ maps[i, : both.shape[1], :kept].double()).float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("transposed", [False, True])
@every_path
def test_the_crosses_of_a_rounding_error(path, randn, device, transposed, dtype):
    backend, factors = select_backend(device), [randn(40, 4), randn(9, 4)]
    x = Ragged([a.T if transposed else a for a in factors], transposed=transposed)
    x = backend.multiply(x, randn(2, 4, 96), [67, 3])
    found = backend.rounding_crosses(x, x.over(x.buffer.to(dtype)))
    for a, *crosses in zip(x.tall(), *found, strict=True):
        error = a.to(dtype).double() - a.double()
        for got, other in zip(crosses, (a.double(), error), strict=True):
            want = pad(error.T @ other, (0, 96 - a.shape[1]) * 2)
            assert (got - want).abs().max() <= 1e-5 * want.abs().max()


@pytest.mark.parametrize("transposed", [False, True])
@every_path
def test_the_crosses_of_a_wide_rounding_error(path, randn, device, transposed):
    """Triton multiplies these as bfloat16, whose errors of 2⁻⁹ mostly cancel in the sums."""
    backend, factor = select_backend(device), randn(200, 4)
    x = Ragged([factor.T if transposed else factor], transposed=transposed)
    x = backend.multiply(x, randn(1, 4, 192), [67])
    with_x, with_itself = backend.rounding_crosses(x, x.over(x.buffer.half()))
    a = pad(x.tall()[0], (0, 192 - 67)).double()
    error = a.float().half().double() - a
    for got, want in ((with_x[0], error.T @ a), (with_itself[0], error.T @ error)):
        assert (got - want).norm() <= 2**-8 * want.norm()
    assert float(with_itself[0].trace()) == pytest.approx(float(error.square().sum()), rel=2e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("transposed", [False, True])
@every_path
def test_wide_half_factors_are_multiplied_as_exactly_as_float32(
    path, randn, device, transposed, dtype
):
    backend, scales = select_backend(device), torch.logspace(-4, 4, 136, device=device)
    factor = (randn(72, 136) * scales).to(dtype)
    x = Ragged([factor.T if transposed else factor], transposed=transposed)
    maps = randn(1, 136, 13) / scales[:, None] * torch.logspace(-25, 25, 13, device=device)
    want = factor.double() @ maps[0].double()
    got = backend.multiply(x, maps).tall()[0]
    assert ((got - want).norm(dim=0) <= 5e-7 * want.norm(dim=0)).all()
    gram, lengths = factor.double().T @ factor.double(), factor.double().norm(dim=0)
    assert ((backend.cross(x, x)[0] - gram).abs() <= 1e-6 * lengths.outer(lengths)).all()


@pytest.mark.skipif(not GPU, reason="needs a GPU: each case compiles to different code")
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("widths", [(3, 37), (8, 64), (32, 32), (96, 16), (128, 128)])
def test_products_in_each_tiling(randn, device, widths, dtype, transposed):
    backend, heights = select_backend(device), (72, 600) if widths[0] % 8 == 0 else (70, 9)
    for other in {dtype, torch.float32}:
        xs, ys = (
            [randn(m, n, dtype=d) for m in heights]
            for n, d in zip(widths, (dtype, other), strict=True)
        )
        x, y = (
            Ragged([t.T if transposed else t for t in side], transposed=transposed)
            for side in (xs, ys)
        )
        maps = randn(2, *widths)
        results = backend.cross(x, y), backend.multiply(x, maps).tall()
        for a, b, right, cross, product in zip(xs, ys, maps, *results, strict=True):
            assert_close(cross.double(), a.double().T @ b.double(), atol=1e-4, rtol=0)
            assert_close(product.double(), a.double() @ right.double(), atol=1e-4, rtol=0)
