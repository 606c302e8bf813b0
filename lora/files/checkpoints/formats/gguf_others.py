"""GGUF's other types, through the `gguf` package. It writes a few of them, only to nearest."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from .....kernels.bake.reference import Grid
from ....core.errors import LoraError
from ...header import DTYPES
from ..gguf_container import package, type_of
from .format import Decoded, Format, Parts, Shape, WeightHeader
from .gguf_blocks import BlockFormat
from .rounding import Sum

_WRITABLE = ("TQ1_0", "TQ2_0", "MXFP4")


class FromPackage(BlockFormat):
    """We do not know its levels, so its steps are those of even levels with as many bits."""

    def recognise(self, header: WeightHeader) -> Format | None:
        if not isinstance(header.kind, str) or header.kind in DTYPES:
            return None
        _, block, block_bytes = type_of(header.kind)
        return replace(self, name=header.kind, bits=8 * block_bytes // block, group=block)

    @property
    def is_writable(self) -> bool:
        return self.name in _WRITABLE

    def decode(self, parts: Parts, shape: Shape, blocks: Iterable[slice]) -> Iterator[Decoded]:
        for rows in blocks:
            data = parts["weight"].view(shape[0], -1)[rows]
            values = unpacked(data.cpu(), self.name).to(data.device).view(-1, self.group)
            yield Decoded(values, values.new_ones(()), gaps=self._steps(values))

    def write(self, total: Sum, old: Parts | None) -> Parts:
        pieces = []
        for rows in total.rows(self.group):
            values = rows.exact.flatten(1).cpu().numpy()
            pieces.append(torch.from_numpy(package().quantize(values, type_of(self.name)[0])))
            after = unpacked(pieces[-1], self.name).to(rows.exact).view_as(rows.exact)
            rows.count(after, self._steps(after))
        return {"weight": torch.cat(pieces)}

    def _steps(self, groups: Tensor) -> Tensor:
        return groups.abs().amax(-1, keepdim=True) * 2.0 ** (1 - self.bits)


def unpacked(data: Tensor, kind: str) -> Tensor:
    """The values of some whole blocks of any type, flat and in float32."""
    number, _, block_bytes = type_of(kind)
    # The package takes sixteen rows at a time, so long rows spare it steps of Python.
    rows = data.view(-1, block_bytes * math.gcd(data.numel() // block_bytes, 256))
    try:
        return torch.from_numpy(package().dequantize(rows.numpy(), number)).view(-1)
    except NotImplementedError as error:
        raise LoraError(f"its type {kind} cannot be read") from error


ANY_OTHER = FromPackage("", Grid.integers(0, 0), 0)
