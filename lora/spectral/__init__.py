"""The SVD of a LoRA's layers, the choice of their ranks under a limit, and their truncation.

Only this folder and `runtime/` import the kernels. The verbs get the few names they need from here.
"""

from ...kernels.backend import Backend
from ...kernels.ragged import Ragged, to_device
from ...kernels.ragged.interface import NULL

__all__ = ["NULL", "Backend", "Ragged", "to_device"]
