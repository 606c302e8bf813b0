import pytest
import torch
from torch.nn import functional

from lora_spectra.kernels import CompatibleLinear, compatible_linear
from lora_spectra.kernels.linear import shaped_linear


@pytest.mark.parametrize(("chunk", "alignment"), [(0, 1), (3, 8), (20, 5), (1, 2)])
def test_padding_and_chunking_keep_the_function_and_its_gradient(randn, chunk, alignment):
    x, weight, bias = (
        randn(*s, dtype=torch.float64).requires_grad_() for s in ((2, 1, 5), (7, 5), (7,))
    )
    for b in (bias, None):
        got = shaped_linear(x, weight, b, chunk, alignment)
        torch.testing.assert_close(got, functional.linear(x, weight, b))
    assert torch.autograd.gradcheck(shaped_linear, (x, weight, bias, chunk, alignment))


def test_only_cuda_bfloat16_is_reshaped(randn, monkeypatch):
    shapes, linear = [], functional.linear
    monkeypatch.setattr(
        functional, "linear", lambda x, w, b: shapes.append(w.shape) or linear(x, w, b)
    )
    x, weight = randn(4, 5, dtype=torch.bfloat16), randn(7, 5, dtype=torch.bfloat16)
    torch.testing.assert_close(compatible_linear(x, weight, None, 4, 8), linear(x, weight))
    assert shapes == ([(4, 8), (3, 8)] if x.is_cuda else [(7, 5)])
    assert compatible_linear(x[:0].float(), weight.float(), None, 4, 8).shape == (0, 7)
    assert shapes[-1] == (7, 5)


def test_the_module_takes_a_linear_layers_state(randn, device):
    plain = torch.nn.Linear(5, 7, device=device)
    ours = CompatibleLinear(5, 7, output_chunk_size=2, input_alignment=8, device=device)
    ours.load_state_dict(plain.state_dict())
    x = randn(3, 5)
    assert torch.equal(ours(x), plain(x))


def test_wrong_calls():
    x = torch.ones(2, 3)
    for call, words in [
        (lambda: CompatibleLinear(2, 2, output_chunk_size=-1), "at least 0"),
        (lambda: compatible_linear(x, x, input_alignment=0), "at least 1"),
        (lambda: compatible_linear(x, x.T), r"\(out, in\)"),
        (lambda: compatible_linear(x, x, torch.ones(3)), r"shape \(2,\)"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
