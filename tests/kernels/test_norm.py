import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from lora_spectra.kernels import rms_norm, rms_norm_add_residual


def expected(x, weight, eps=1e-6):
    return functional.rms_norm(x.double(), x.shape[1:], weight.double(), eps)


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16])
def dtype(request, path, device):
    if request.param == torch.bfloat16 and path == "triton" and device.type == "cpu":
        pytest.skip("needs a GPU: the interpreter rounds bfloat16 wrongly")
    return request.param


@pytest.mark.parametrize("n", [1, 37, 4096, 40000])
def test_strided_and_zero_rows(randn, dtype, n):
    x, weight = randn(3, n + 5, dtype=dtype)[:, 2 : n + 2], randn(n, dtype=dtype)
    x[1] = 0
    frame = torch.full((3, n + 3), 7.0).to(x)
    rms_norm(x, weight, frame[:, :n], 1e-6)
    assert_close(frame[:, :n], expected(x, weight).to(dtype))
    assert (frame[:, n:] == 7).all()


@pytest.mark.parametrize("in_place", [False, True])
def test_residual(randn, dtype, in_place):
    x, residual, weight = (randn(*shape, dtype=dtype) for shape in ((3, 37), (3, 37), (37,)))
    before, total, out = x.clone(), x + residual, None if in_place else torch.empty_like(x)
    rms_norm_add_residual(x, residual, weight, 1e-6, out)
    assert torch.equal(residual, total)
    assert_close(x if in_place else out, expected(total, weight).to(dtype))
    assert in_place or torch.equal(x, before)


def test_scales_and_saturation(path, randn):
    x, weight = randn(3, 37), randn(37)
    out, scales = torch.empty_like(x).half(), torch.tensor([1e-3, 1e5]).to(x)
    rms_norm(x, weight, out, 1e-6, scales[:1], scales[1])
    assert_close(out, (expected(x * 1e-3, weight) * 1e5).clamp(-65504, 65504).half())
    assert out.abs().max() == 65504


def test_fp8(randn):
    x, weight = randn(3, 64).to(torch.float8_e4m3fn), randn(64)
    out, scale = torch.empty_like(x), torch.tensor([300.0]).to(weight)
    rms_norm(x, weight, out, 1e-6, scale, scale)
    assert_close(out.double(), (expected(x, weight) * 300).clamp(-448, 448), rtol=2**-4, atol=0.01)


def test_column_major_and_empty(path, randn):
    x, weight = randn(5, 3).T, randn(5)
    out = torch.empty_like(x)
    rms_norm(x, weight, out, 1e-6)
    rms_norm(x[:0], weight, out[:0], 1e-6)
    assert_close(out, expected(x, weight).float())


def test_wrong_calls():
    x, weight = torch.ones(2, 3), torch.ones(3)
    for call, words in [
        (lambda: rms_norm(weight, weight, weight, 0), "rows, columns"),
        (lambda: rms_norm(x, weight[:2], x, 0), r"weight must have the shape \(3,\)"),
        (lambda: rms_norm(x, weight, x.int(), 0), "floating-point"),
        (lambda: rms_norm(x, weight, x, -1), "at least 0"),
        (lambda: rms_norm(x, weight, x, 0, weight), "one element"),
        (lambda: rms_norm_add_residual(x, x[:1], weight, 0), "residual must have"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
