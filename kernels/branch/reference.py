"""The second half of a LoRA's branch, in plain torch."""

from torch import Tensor

# A rank is padded with zeros to a multiple of this, as `compatible_linear` pads its inputs. Rows of
# 16-bit values then start at multiples of 16 bytes, without which a GPU's products are much slower.
RANK_ALIGNMENT = 8


def add_branch(outputs: Tensor, hidden: Tensor, gains: Tensor, up: Tensor) -> None:
    outputs.addmm_((hidden * gains).to(hidden.dtype), up.T)
