"""Every public call under `torch.compile`, `vmap` and `torch.func`, against its own plain call."""

import importlib.util
import sys

import pytest
import torch
from needs import ROOT
from torch.testing import assert_close

from lora_spectra import kernels
from lora_spectra.kernels.runtime.operators import NAMESPACE

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
BACKEND = "inductor" if torch.cuda.is_available() else "aot_eager"


def svd_up_to_signs(a):
    u, s, vh = kernels.batched_svd(a, full_matrices=False)
    return u**2, s, vh**2


def normed(x):
    out, residual = torch.empty_like(x), 2 * x.detach()
    kernels.rms_norm(x, x[0], out, 1e-6)
    kernels.rms_norm_add_residual(out, residual, x[1], 1e-6)
    return out, residual


# Each takes one matrix, and gives a tuple of tensors.
CALLS = {
    "tall svd": svd_up_to_signs,
    "wide svd": lambda a: svd_up_to_signs(a.mT),
    "svdvals": lambda a: (kernels.batched_svdvals(a),),
    "procrustes": lambda a: kernels.batched_procrustes(a, a.flip(0).square(), schulz_iters=4)[:1],
    "kabsch": lambda a: kernels.kabsch(a, a.flip(0).square()),
    "weighted kabsch": lambda a: kernels.kabsch(a, a.flip(0).square(), a[:, 0].exp()),
    "invsqrt": lambda a: (kernels.newton_schulz_invsqrt(a.mT @ a, 4),),
    "mhc": lambda a: (kernels.mhc_sinkhorn(a, 3),),
    "l2": lambda a: kernels.l2_sinkhorn(a, 2),
    "norm": normed,
    "linear": lambda a: (kernels.compatible_linear(a, a),),
}
DIFFERENTIABLE = [name for name in CALLS if name != "norm"]


def loss_of(name):
    return lambda a: sum(x.sin().sum() for x in CALLS[name](a))


def gradient(loss, a):
    a = a.clone().requires_grad_()
    return torch.autograd.grad(loss(a), a)[0]


@pytest.mark.parametrize("name", CALLS)
def test_compile_takes_the_whole_graph(randn, name):
    a, compiled = randn(6, 3), torch.compile(CALLS[name], fullgraph=True, backend=BACKEND)
    assert_close(compiled(a), CALLS[name](a))
    if name in DIFFERENTIABLE:
        loss = torch.compile(loss_of(name), fullgraph=True, backend="aot_eager")
        assert_close(gradient(loss, a), gradient(loss_of(name), a), atol=1e-4, rtol=1e-4)
    torch.compiler.reset()


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.interpreted
def test_vmap_gives_what_a_loop_does(path, randn, name):
    a = randn(6, 2, 3)
    looped = [torch.stack(x) for x in zip(*map(CALLS[name], a.unbind(1)), strict=True)]
    assert_close(list(torch.vmap(CALLS[name], 1)(a)), looped, atol=1e-4, rtol=1e-4)


def test_vmap_refuses_one_output_for_all_items(randn):
    x, out = randn(2, 4, 3), randn(4, 3)
    with pytest.raises(ValueError, match="out is written to"):
        torch.vmap(lambda x: kernels.rms_norm(x, x[0], out, 1e-6) or x)(x)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_func_grad_inside_and_outside_of_vmap(randn, name):
    a, loss = randn(2, 6, 3, dtype=torch.float64), loss_of(name)
    expected = torch.stack([gradient(loss, x) for x in a])
    assert_close(torch.func.grad(loss)(a[0]), expected[0])
    assert_close(torch.vmap(torch.func.grad(loss))(a), expected)
    assert_close(torch.func.grad(lambda x: torch.vmap(loss)(x).sum())(a), expected)
    assert_close(gradient(lambda x: torch.vmap(loss)(x).sum(), a), expected)
    assert_close(torch.func.jacfwd(loss)(a[0]), expected[0])


@pytest.mark.parametrize("shape", [(5, 3), (3, 3), (2, 4)])
def test_forward_and_second_derivatives_of_the_svd(randn, shape):
    a = randn(*shape, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(svd_up_to_signs, a, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(svd_up_to_signs, a)


@pytest.mark.parametrize("name", ["tall svd", "wide svd", "mhc", "kabsch"])
@pytest.mark.interpreted
def test_gradients_through_the_kernels(path, randn, name):
    a, loss = randn(2, 6, 3), loss_of(name)
    expected = torch.stack([gradient(loss, x) for x in a.double()]).float()
    assert_close(torch.vmap(torch.func.grad(loss))(a), expected, atol=1e-4, rtol=1e-4)


def test_opcheck(randn):
    def matrices(*shape):
        return randn(2, *shape).requires_grad_()

    a, b, x = matrices(6, 3), matrices(6, 3), randn(6, 3)
    u, s, vh = (x.requires_grad_() for x in kernels.batched_svd(a.detach()))
    arguments = {
        "matmul": (a, matrices(3, 4)),
        "svd": (a, "auto", None, 6),
        "svdvals": (a,),
        "svd_backward": (u, s, vh, b, matrices(3), None),
        "square_roots": ((a.mT @ a).detach().requires_grad_(), 2, 0.0),
        "procrustes": (a, b, 2, False, 1),
        "kabsch": (a, b, None),
        "mhc_sinkhorn": (a, 2, 1e-6),
        "l2_sinkhorn": (x.clone().requires_grad_(), 1, 1e-20, 1.0),
        "rms_norm": (x, randn(3), randn(6, 3), randn(6, 3), None, None, 1e-6),
    }
    registered = torch._C._dispatch_get_all_op_names()
    assert {x for x in registered if x.startswith(f"{NAMESPACE}::")} == {
        f"{NAMESPACE}::{name}" for name in arguments
    }
    for name, given in arguments.items():
        torch.library.opcheck(getattr(getattr(torch.ops, NAMESPACE), name).default, given)


def test_a_second_copy_of_the_package_loads_beside_the_first(randn, monkeypatch):
    """As when ComfyUI has the node pack, and pip the command."""
    spec = importlib.util.spec_from_file_location("second_copy", ROOT / "kernels" / "__init__.py")
    second = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "second_copy", second)
    spec.loader.exec_module(second)
    a = randn(5, 3)
    assert_close(second.batched_svd(a, "torch").S, kernels.batched_svd(a).S)
