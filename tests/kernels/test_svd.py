from functools import partial

import pytest
import torch
from matrices import families, svd_errors

from lora_spectra.kernels import (
    batched_svd,
    batched_svd2,
    batched_svd3,
    batched_svdvals,
    gram_eigh_svd,
)

GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
wide = partial(pytest.param, marks=pytest.mark.interpreted)
LIMITS = {"S": 3e-5, "USVh": 3e-5, "U": 1e-4, "Vh": 1e-4}
# The interpreter takes seconds for one wide matrix, so there it gets one of each kind of trouble.
TROUBLE = ("zero", "ones", "condition 1e+06", "rotated, near underflow", "uniform, huge")
LARGE = [(1024, 2), (5000, 3), (70000, 12), (9001, 27), (9000, 32), (200, 192), (520, 512)]


def check(a, factors, names=None, limits=LIMITS):
    k = min(a.shape[-2:])
    shapes = [(*a.shape[:-1], k), (*a.shape[:-2], k), (*a.shape[:-2], k, a.shape[-1])]
    assert [(x.shape, x.dtype, x.device) for x in factors] == [
        (s, a.dtype, a.device) for s in shapes
    ]
    assert (factors[1].diff() <= 0).all()
    assert (factors[1] >= 0).all()
    for what, errors in svd_errors(a, *factors).items():
        worst = errors.flatten().nan_to_num(1).argmax()
        assert errors.max() <= limits[what], (what, names and names[worst], tuple(a.shape))


def check_families(m, n, device, only=None, svd=batched_svd):
    matrices = {k: v for k, v in families(m, n).items() if only is None or k in only}
    a = torch.stack(list(matrices.values())).float().to(device)
    check(a, svd(a), list(matrices))
    return a


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (3, 3), (11, 2), (16, 3), (4, 4), (8, 7)])
def test_every_family_in_one_batch_of_small_matrices(path, device, shape):
    check_families(*shape, device)


@pytest.mark.parametrize(
    "shape", [(50, 3), (40, 5), wide((20, 17)), wide((40, 20)), wide((40, 33))]
)
def test_families_through_each_kernel(variant, device, shape):
    few = ("ones",) if shape[1] > 32 else TROUBLE
    check_families(*shape, device, None if GPU or variant == "torch" else few)


@pytest.mark.parametrize("shape", [(1, 1), (9, 4), (40, 40), (300, 130)])
def test_gram_eigh(device, shape):
    check_families(*shape, device, svd=gram_eigh_svd)


@pytest.mark.parametrize("first", range(1, 129, 16))
def test_every_width(variant, device, first):
    if variant != "torch" and not GPU:
        pytest.skip("needs a GPU")
    for n in range(first, first + 16, 1 if variant != "torch" else 5):
        check_families(n + (n % 3) * 50, n, device)


@needs_gpu
@pytest.mark.parametrize("shape", LARGE)
def test_large_matrices(variant, device, shape):
    a = check_families(*shape, device)
    exact = torch.linalg.svdvals(a.cpu().double())
    assert ((batched_svdvals(a).cpu() - exact).abs() <= 3e-5 * exact[:, :1]).all()


@needs_gpu
@pytest.mark.parametrize("n", [33, 48, 51, 64])
def test_a_batch_too_small_to_fill_the_card(variant, device, n):
    for a in torch.stack(list(families(100, n).values())).float().to(device).split(8):
        check(a, batched_svd(a))


@pytest.mark.parametrize("n", [33, 64, 65, 128, 129, 192, 200, 384, 700, 1024] if GPU else [33])
@pytest.mark.interpreted
def test_square_matrices_of_each_size(path, device, n):
    if path == "torch":
        pytest.skip("only the kernels treat them apart")
    check_families(n, n, device, None if GPU and n < 500 else (*TROUBLE, "identity", "kahan"))


@needs_gpu
@pytest.mark.parametrize("shape", [(50, 3), (16, 8), (1024, 16), (100, 40)])
def test_values_that_are_equal_stay_in_order(variant, randn, shape):
    """Sparse matrices of ones have many such values, which a GPU's quick square root can swap."""
    a = (randn(512, *shape).abs() < 4 / shape[0]).float()
    check(a, batched_svd(a))


def nearly_dependent(m, n):
    """Two columns whose small difference is most of all the others. A map without pivoting then
    amplifies rounding the most."""
    a = families(m, n)["gaussian"]
    made = {}
    for angle in (1e-2, 3e-3, 1e-3, 1e-5, 1e-7):
        b = 0.01 * a + a[:, 1:2]
        b[:, 0], b[:, 1] = a[:, 0], a[:, 0] + angle * a[:, 1]
        made[f"at an angle of {angle:g}"] = b
        short = made[f"a short one at an angle of {angle:g}"] = a.clone()
        short[:, 0] = 1e-8 * (a[:, 1] + 0.03 * angle * a[:, 0])
    eye = torch.eye(m, n, dtype=a.dtype)
    made["each nearly the next"] = 1e-7 * eye + eye.roll(1, 1).triu() * a[0].abs()
    return made | {"all near the first": a[:, :1] + 0.3 * a * (torch.arange(n) > 0)}


@pytest.mark.parametrize("shape", [(40, 6), (300, 40), (600, 256)] if GPU else [(40, 6)])
@pytest.mark.interpreted
def test_columns_that_cholesky_qr_finds_hardest(variant, device, shape):
    matrices = nearly_dependent(*shape)
    a = torch.stack(list(matrices.values())).float().to(device)
    check(a, batched_svd(a), list(matrices))


@pytest.mark.interpreted
def test_a_batch_with_too_much_scratch_goes_in_parts(path, randn, monkeypatch):
    if path == "torch":
        pytest.skip("only the kernels have scratch")
    monkeypatch.setattr("lora_spectra.kernels.svd.fused._MOST_SCRATCH", 1)
    a = randn(9, 35, 4)
    check(a, batched_svd(a))


@pytest.mark.parametrize("shape", [(40, 35), (35, 35), (4, 9)])
@pytest.mark.interpreted
def test_the_gradient_of_each_factor_against_float64_torch(path, randn, shape):
    a = randn(1, *shape).requires_grad_()
    exact = a.detach().cpu().double().requires_grad_()
    ours, theirs = batched_svd(a), torch.linalg.svd(exact, full_matrices=False)
    for used in ((0,), (1,), (2,), (0, 1, 2)):
        got, want = (
            torch.autograd.grad(sum(x[i].square().sin().sum() for i in used), y, retain_graph=True)[
                0
            ]
            for x, y in ((ours, a), (theirs, exact))
        )
        assert (got.cpu() - want).norm() <= 1e-3 * want.norm()


@needs_gpu
def test_a_repeated_call_reads_its_new_values(variant, randn):
    """The third call on, the launches are those of a graph."""
    a = randn(4, 300, 40)
    for turn in range(5):
        a.copy_(randn(4, 300, 40) * torch.logspace(0, -turn, 40).to(a))
        with torch.inference_mode(turn == 1):
            check(a, batched_svd(a))


@pytest.mark.interpreted
def test_a_matrix_too_large_for_registers(path, randn):
    a = randn(1, 195, 195)
    check(a, batched_svd(a))


@pytest.mark.interpreted
def test_a_few_tall_matrices_are_split_by_rows(variant, randn):
    a = randn(1, 4200, 4)
    a[..., 3] = a[..., 0]
    check(a, batched_svd(a, block_m=128))


@pytest.mark.interpreted
def test_values_alone(variant, device):
    a = torch.stack([families(40, 5)[name] for name in TROUBLE]).float().to(device)
    exact = torch.linalg.svdvals(a.cpu().double())
    for x in (a, a.mT):
        assert ((batched_svdvals(x).cpu() - exact).abs() <= 3e-5 * exact[:, :1]).all()


LAYOUTS = {
    "no batch axis": lambda x: x[0, 0],
    "two batch axes": lambda x: x,
    "wide": lambda x: x[0].mT.contiguous(),
    "column-major": lambda x: x[0].mT.contiguous().mT,
    "every other row and column": lambda x: x.repeat_interleave(2, -1)[0, :, ::2, ::2],
    "batch axis last": lambda x: x[0].permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "broadcast": lambda x: x[0, 0].expand(2, -1, -1),
    "off alignment": lambda x: x.flatten()[1 : 1 + x[0, 0].numel()].view(x[0, 0].shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.interpreted
def test_any_layout(path, randn, layout):
    for shape in ((6, 3), (8, 4), (68, 4)):
        a = LAYOUTS[layout](randn(2, 2, *shape))
        before = a.clone()
        check(a, batched_svd(a))
        assert torch.equal(a, before)


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 4, 4), (2, 0, 3), (2, 3, 0), (0, 0)])
def test_empty(path, randn, shape):
    expected = torch.linalg.svd(torch.empty(shape), full_matrices=False)
    assert [x.shape for x in batched_svd(randn(*shape))] == [x.shape for x in expected]
    assert batched_svdvals(randn(*shape)).shape == expected.S.shape


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_each_dtype_comes_back_with_its_gradient(path, randn, dtype):
    for shape in ((9, 3), (9, 5), (40, 5)):
        a = randn(1, *shape, dtype=dtype).requires_grad_()
        factors = batched_svd(a)
        limit = (50 if dtype == torch.float64 else 2) * torch.finfo(dtype).eps
        check(a.detach(), [x.detach() for x in factors], limits=dict.fromkeys(LIMITS, limit))
        assert torch.autograd.grad(factors[1].sum(), a)[0].dtype == dtype


@needs_gpu
@pytest.mark.parametrize("shape", [(7, 3), (12, 12), (100, 20), (100, 70), (140, 140)])
def test_float64_families(path, device, shape):
    matrices = families(*shape)
    a = torch.stack(list(matrices.values())).to(device)
    a = torch.cat([a, a * 1e250, a * 1e-250])
    u, s, vh = batched_svd(a)
    size = a.abs().amax((1, 2), keepdim=True).clamp_min(1e-300)
    check(a / size, (u, s / size[:, 0], vh), [*matrices] * 3, dict.fromkeys(LIMITS, 1e-12))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "shape", [(3, 3), (50, 2), (6, 5), (40, 4), wide((40, 20)), wide((33, 33))]
)
def test_a_matrix_that_is_not_finite_keeps_to_itself(variant, randn, shape):
    a = randn(3, *shape)
    clean = batched_svd(a)
    a[0, 1, 1], a[2, 2, 0] = torch.nan, torch.inf
    for before, after in zip(clean, batched_svd(a), strict=True):
        assert torch.equal(before[1], after[1])
        assert after[::2].isnan().all()


def test_autocast_and_tf32_change_nothing(path, randn, device):
    a = randn(1, 40, 6).requires_grad_()

    def run():
        u, s, vh = batched_svd(a)
        return u, s, vh, torch.autograd.grad(u[:, 0].sum() + s.sum() + vh[:, :, 0].sum(), a)[0]

    plain = run()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type, torch.bfloat16):
            assert all(map(torch.equal, plain, run()))
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("shape", [(2, 5, 3), (1, 4, 4), (1, 2, 5), (6, 1)])
def test_gradcheck(randn, shape):
    def up_to_signs(a):
        u, s, vh = batched_svd(a)
        return u**2, s, vh**2, u @ vh, batched_svdvals(a), gram_eigh_svd(a)[2] ** 2

    assert torch.autograd.gradcheck(
        up_to_signs, randn(*shape, dtype=torch.float64).requires_grad_()
    )


def test_gradients_at_repeated_and_zero_values(path, device):
    a = torch.stack([torch.eye(5, 4), torch.zeros(5, 4)]).to(device).requires_grad_()
    torch.testing.assert_close(torch.autograd.grad(batched_svdvals(a).square().sum(), a)[0], 2 * a)
    u, _, vh = batched_svd(a)
    assert torch.autograd.grad((u @ vh).cos().sum(), a)[0].isfinite().all()


def test_it_can_replace_torchs_call(randn):
    a = randn(2, 5, 3)
    ours, theirs = (svd(a, full_matrices=False) for svd in (batched_svd, torch.linalg.svd))
    torch.testing.assert_close(ours.S, theirs.S)
    torch.testing.assert_close(ours.U @ ours.Vh, theirs.U @ theirs.Vh, atol=1e-4, rtol=0)
    assert batched_svd(a[:, :3], full_matrices=True).U.shape == (2, 3, 3)


def test_two_and_three_columns(path, randn):
    for svd, n in ((batched_svd2, 2), (batched_svd3, 3)):
        a = randn(2, 40, n)
        check(a, svd(a))
        check(a, svd(a, block_m=16))
        check(a[:, :1], svd(a[:, :1]))


@needs_gpu
@pytest.mark.xdist_group("most of the GPU's memory")
@pytest.mark.parametrize(
    "shape", [(2**28 + 9, 3, 3), (2**23 + 9, 16, 16), (2**16 + 9, 1024, 32), (2**15 + 9, 1024, 64)]
)
def test_a_batch_of_more_than_2_to_the_31_elements(shape):
    if torch.cuda.mem_get_info()[0] < 45e9:
        pytest.skip("needs 45 GB of GPU memory")
    a = torch.randn(shape, device="cuda")
    ends = [0, len(a) // 2, -2, -1]
    check(a[ends], [x[ends] for x in batched_svd(a)])
    del a
    torch.cuda.empty_cache()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_another_gpu_than_the_current_one():
    a = torch.randn(4, 100, 40, device="cuda:1")
    check(a, batched_svd(a))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: batched_svd([[1.0]]), TypeError, "must be a tensor"),
        (lambda: batched_svd(torch.ones(3)), ValueError, r"\(..., m, n\)"),
        (lambda: batched_svdvals(torch.ones(3, 3).long()), TypeError, "float32"),
        (lambda: batched_svd(torch.ones(3, 3).cfloat()), TypeError, "complex64"),
        (lambda: batched_svd(torch.ones(3, 3), "fast"), ValueError, "gram_eigh"),
        (lambda: batched_svd(torch.ones(3, 3), block_m=48), ValueError, "power of two"),
        (lambda: batched_svd(torch.ones(1025, 1025), "triton"), ValueError, "at most 1024"),
        (lambda: batched_svd(torch.ones(4, 3), full_matrices=True), ValueError, "thin"),
        (lambda: batched_svd2(torch.ones(4, 3)), ValueError, r"\(..., m, 2\)"),
        (lambda: batched_svd3(torch.ones(4, 3), jacobi_iters=0), ValueError, "at least 1"),
    ],
)
def test_wrong_calls(call, error, words):
    with pytest.raises(error, match=words):
        call()
