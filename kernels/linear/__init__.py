"""A linear layer whose bf16 GEMM shapes on CUDA are the caller's choice.

The library picks a kernel, and with it an order of summation, by shape; fixing the shapes fixes
the rounding.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..runtime.arguments import check_count


def _check_options(output_chunk_size: int, input_alignment: int) -> None:
    check_count("output_chunk_size", output_chunk_size, 0)
    check_count("input_alignment", input_alignment, 1)


def shaped_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, output_chunk_size: int, input_alignment: int
) -> Tensor:
    """The padding and chunking of `compatible_linear`, on any device."""
    if padding := -x.shape[-1] % input_alignment:
        x, weight = functional.pad(x, (0, padding)), functional.pad(weight, (0, padding))
    if not 0 < output_chunk_size < len(weight):
        return functional.linear(x, weight, bias)
    weights = weight.split(output_chunk_size)
    biases = [None] * len(weights) if bias is None else bias.split(output_chunk_size)
    return torch.cat([functional.linear(x, w, b) for w, b in zip(weights, biases, strict=True)], -1)


def compatible_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    output_chunk_size: int = 0,
    input_alignment: int = 1,
) -> Tensor:
    """`F.linear`. For CUDA bf16, the inner size is padded with zeros to a multiple of
    `input_alignment`, and outputs are computed `output_chunk_size` at a time (0: all at once).
    """
    _check_options(output_chunk_size, input_alignment)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        shapes = f"{tuple(x.shape)} and {tuple(weight.shape)}"
        raise ValueError(f"x and weight must have the shapes (..., in) and (out, in), not {shapes}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have the shape ({len(weight)},), not {tuple(bias.shape)}")
    if x.is_cuda and x.dtype == torch.bfloat16:
        return shaped_linear(x, weight, bias, output_chunk_size, input_alignment)
    return functional.linear(x, weight, bias)


class CompatibleLinear(nn.Linear):
    """An `nn.Linear`, with the same state dict, that runs `compatible_linear`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        output_chunk_size: int = 0,
        input_alignment: int = 1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        _check_options(output_chunk_size, input_alignment)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.output_chunk_size, self.input_alignment = output_chunk_size, input_alignment

    def forward(self, input: Tensor) -> Tensor:
        options = self.output_chunk_size, self.input_alignment
        return compatible_linear(input, self.weight, self.bias, *options)
