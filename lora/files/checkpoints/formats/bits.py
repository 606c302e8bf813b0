"""How formats arrange small numbers in bytes, and scales in tiles."""

import torch
from torch import Tensor


def fields(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """Each row of bytes as numbers of so many bits, the lowest bits first.

    A `run` of bytes gives the lowest field of each of them, then the next field of each, and so on.
    """
    runs = data.view(torch.uint8).unflatten(1, (-1, run))
    shifted = [runs, *(runs >> x for x in range(bits, 8, bits))]
    return torch.stack(shifted, 2).flatten(1).bitwise_and_(2**bits - 1)


def packed(numbers: Tensor, bits: int, run: int = 1) -> Tensor:
    """The inverse of `fields`. Any higher bits of the numbers are left out."""
    data, *higher = (numbers & 2**bits - 1).unflatten(1, (-1, 8 // bits, run)).unbind(2)
    for place, field in enumerate(higher, 1):
        data = data.add(field, alpha=2 ** (bits * place))
    return data.flatten(1)


def tiled_shape(rows: int, columns: int) -> tuple[int, int]:
    return rows + -rows % 128, columns + -columns % 4


def tiled(scales: Tensor) -> Tensor:
    """A matrix of bytes in cuBLAS's layout for block scales, which has tiles of 128 × 4."""
    height, width = tiled_shape(*scales.shape)
    padded = scales.new_zeros(height, width)
    padded[: len(scales), : scales.shape[1]] = scales
    return padded.view(-1, 4, 32, width // 4, 4).transpose(1, 3).reshape(height, width)


def untiled(scales: Tensor, rows: int, columns: int) -> Tensor:
    """The inverse of `tiled`."""
    height, width = tiled_shape(rows, columns)
    tiles = scales.view(torch.uint8).view(-1, width // 4, 32, 4, 4)
    return tiles.transpose(1, 3).reshape(height, width)[:rows, :columns]
