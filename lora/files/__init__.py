"""LoRA files: every spelling in, and one that ComfyUI takes out."""

from ..runtime.dtypes import DTYPES, dtype_name
from .loading import load
from .parsing import from_state_dict
from .sizes import SizeModel, size_model

__all__ = [
    "DTYPES",
    "SizeModel",
    "dtype_name",
    "from_state_dict",
    "load",
    "size_model",
]
