"""The spectral form of a layer, what to keep of it under a limit, and the truncation to that.

The verbs work on batches through these names, and import nothing of the kernels themselves.
"""

from ...kernels.backend import Backend
from ...kernels.ragged import Ragged, to_device
from ...kernels.ragged.interface import NULL

__all__ = ["NULL", "Backend", "Ragged", "to_device"]
