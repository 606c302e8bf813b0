import pytest
import torch

from lora_spectra.kernels.branch import add_branch
from lora_spectra.kernels.runtime import building, dispatch


@pytest.mark.parametrize(
    ("tokens", "columns", "rank"),
    [(1, 72, 8), (130, 200, 24), (70, 64, 152), (9, 40, 256), (9, 40, 264), (9, 37, 16), (0, 8, 8)],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_it_adds_the_product_to_its_columns_and_no_others(
    path, randn, tokens, columns, rank, dtype
):
    wide, hidden = randn(tokens, columns + 16, dtype=dtype), randn(tokens, rank, dtype=dtype)
    if dtype == torch.bfloat16 and path == "triton" and not wide.is_cuda:
        pytest.skip("the interpreter cannot multiply bf16")
    up, gains = randn(columns, rank, dtype=dtype), 0.2 * randn(rank)
    exact = wide.double()
    exact[:, 8:-8] += (hidden.double() * gains) @ up.double().T
    for _ in range(3 if wide.is_cuda else 1):  # The first calls are made while kernels compile.
        got = wide.clone()
        add_branch(got[:, 8:-8], hidden, gains, up)
        assert (got - exact).norm() <= 2 * torch.finfo(dtype).eps * exact.norm()
        assert torch.equal(got[:, :8], wide[:, :8]) and torch.equal(got[:, -8:], wide[:, -8:])
        building._one_at_a_time.submit(int).result()
    if path == "triton":
        takes = dtype.itemsize == 2 and rank <= 256 and columns % 8 == 0
        assert dispatch.triton_code("branch.fused").takes(got[:, 8:-8], up) == takes
