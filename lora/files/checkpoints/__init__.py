"""A whole model's weights, read one at a time under the names that LoRAs use."""

from .weights import Checkpoint, Weights, read_model

__all__ = ["Checkpoint", "Weights", "read_model"]
