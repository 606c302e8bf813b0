"""The kinds of layer. Each stands for an additive change ΔW to one weight."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True, eq=False)
class LowRank:
    """ΔW = scale · up @ down."""

    up: Tensor  # (out, rank)
    down: Tensor  # (rank, in); a convolution's `in` is channels × kernel, flattened
    scale: float = 1.0
    kernel: tuple[int, ...] = ()  # a convolution's window; () for a linear layer
    magnitude: Tensor | None = None  # DoRA: (out, 1) or (1, channels)

    @property
    def shape(self) -> tuple[int, int]:
        return self.up.shape[0], self.down.shape[1]

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    def low_rank(self) -> "LowRank":
        """The same ΔW as two factors."""
        return self


Layer = LowRank
