"""The SVD of a LoRA's layers, the choice of their ranks under a limit, and their truncation.

The verbs do not import the kernels. They get the few names that they need from here.
"""

from ...kernels.backend import Backend
from ...kernels.ragged import Ragged, to_device
from ...kernels.ragged.interface import NULL

__all__ = ["NULL", "Backend", "Ragged", "to_device"]
