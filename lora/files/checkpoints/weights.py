"""One checkpoint, from a path or from memory."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from ...core.arguments import check_checkpoint
from ...core.errors import LoraError, in_file
from .layout import by_lora_names
from .quantised import check_readable, dequantised
from .shards import Fetch, stored_tensors

# A file, a folder or an index of shards; or a mapping, which may make each tensor when asked.
Checkpoint = str | os.PathLike[str] | Mapping[str, Tensor]

_LORA_KEY = re.compile(r"[._]lora[._](up|B)\b|\.(hada|lokr)_w1")
_USUAL_BYTES = 2**21  # of a tensor, where only making it would tell


class Weights:
    """Keys are a model's paths with no prefix, and ComfyUI's names for text encoders."""

    def __init__(self, checkpoint: Checkpoint, role: str) -> None:
        check_checkpoint(checkpoint)
        if not isinstance(checkpoint, Mapping):
            checkpoint = Path(os.path.abspath(checkpoint))
        self.name = checkpoint.name if isinstance(checkpoint, Path) else role
        with in_file(self.name):
            if isinstance(checkpoint, Path):
                stored, size = stored_tensors(checkpoint)
            else:
                stored, size = _held(checkpoint), _USUAL_BYTES * len(checkpoint)
            self.values = size // 2  # roughly
            refuse_lora(stored)
            weights = dequantised(stored)
            self.scaled = len(weights) < len(stored)  # fp8 weights then come as float32
            self._tensors, self.others, self.native = by_lora_names(weights)
        self.keys = self._tensors.keys()

    def in_fp8(self, tensor: Tensor) -> bool:
        """Whether a tensor that `read` gave was stored in fp8."""
        return tensor.dtype.itemsize == 1 or (
            self.scaled and tensor.dtype == torch.float32 and tensor.ndim > 1
        )

    def read(self, key: str, device: torch.device) -> Tensor:
        """Never to be changed in place: it may be the caller's."""
        with in_file(self.name):
            tensor = self._tensors[key](device)
            if key.endswith(".weight"):
                check_readable(key, tensor)
        return tensor


def refuse_lora(keys: Iterable[str]) -> None:
    """Raises if these are the keys of a LoRA, and so of no checkpoint."""
    if key := next(filter(_LORA_KEY.search, keys), None):
        raise LoraError(f"it is a LoRA ({key}), where a full checkpoint is needed")


def _held(tensors: Mapping[str, Tensor]) -> dict[str, Fetch]:
    def fetch(key: str) -> Fetch:
        return lambda device: tensors[key].detach().to(device)

    return {key: fetch(key) for key in tensors}
