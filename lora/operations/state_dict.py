"""A LoRA as the tensors that ComfyUI's loader takes, without a file."""

import torch
from torch import Tensor

from ..core.errors import in_file
from ..core.value import Lora
from ..families.dialects import respell
from ..files.encoding import check_finite, encode
from ..runtime.dtypes import dtype_name
from ..spectral.rounding import round_lora


def to_state_dict(
    lora: Lora, *, dialect: str | None = None, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """The tensors of its file, which ComfyUI's loader takes. Some may be the LoRA's own."""
    with in_file(lora.name):
        dtype_name(dtype or lora.dtype)
        tensors = encode(respell(round_lora(lora, dtype).lora, dialect))
        check_finite(tensors)
        return {key: tensor.contiguous() for key, tensor in tensors.items()}
