"""A matrix in registers, laid out so that the sum of a row needs only a few shuffles.

Such a tile has four axes: a thread's rows, chunks of columns, GROUPS of threads, and the CHUNK of
columns that the threads of a group share. A group lies within one warp, and has whole rows.
"""

import torch
import triton
import triton.language as tl


def warps_for(chunk: int, groups: int, dtype: torch.dtype) -> int:
    """A thread has 16 bytes of each chunk."""
    return chunk * dtype.itemsize // 16 * groups // 32


@triton.jit
def row_starts(ROWS: tl.constexpr, GROUPS: tl.constexpr) -> tl.tensor:
    """The rows of the first group. The others have those that follow each."""
    return tl.arange(0, ROWS // GROUPS)[:, None, None, None] * GROUPS


@triton.jit
def row_indices(ROWS: tl.constexpr, GROUPS: tl.constexpr) -> tl.tensor:
    return row_starts(ROWS, GROUPS) + tl.arange(0, GROUPS)[None, None, :, None]


@triton.jit
def chunk_starts(N: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.arange(0, N // CHUNK)[None, :, None, None] * CHUNK


@triton.jit
def column_indices(N: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return chunk_starts(N, CHUNK) + tl.arange(0, CHUNK)[None, None, None, :]


@triton.jit
def tile_pointers(base: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """The hints are true of the last axis, the only one along which a load is widened. On the
    others they only make the compiler give the threads and warps to the third."""
    return tl.max_contiguous(tl.multiple_of(base + offsets, (4, 4, 4, 16)), (1, 1, 2, 4))


@triton.jit
def only(wanted: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """The tile where it is `wanted`, and elsewhere −0, which adds nothing to any number.

    If `wanted` is the same for all threads and known at compile time, the compiler drops all work
    on the rest of the tile, and its registers. So the part in use need not be a power of two.
    """
    minus_zero = tl.full((), -(2**31), tl.int32).to(tl.float32, bitcast=True)
    return tl.where(wanted, tile, minus_zero.to(tile.dtype))


@triton.jit
def across(tile: tl.tensor) -> tl.tensor:
    """The sum of each row."""
    return tl.sum(tl.sum(tile, 1, keep_dims=True), 3, keep_dims=True)


@triton.jit
def down(tile: tl.tensor) -> tl.tensor:
    """The sum of each column, as a plain vector.

    The new axis makes the compiler hand each column to one thread. Its own sum across warps takes
    several times as long.
    """
    parts = tl.permute(tl.sum(tile, 0), (1, 0, 2))
    parts = tl.reshape(parts, (parts.shape[0], parts.shape[1] * parts.shape[2]))
    return tl.reshape(tl.sum(parts[None, :, :], 1), (parts.shape[1],))


@triton.jit
def as_row(vector: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.reshape(vector, (vector.shape[0] // CHUNK, CHUNK))[None, :, None, :]
