"""A whole model's weights, read one at a time under the names that LoRAs use."""

from .headers import read_model
from .weights import Checkpoint, Weights

__all__ = ["Checkpoint", "Weights", "read_model"]
