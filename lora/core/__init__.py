"""The Lora value, its kinds of layer, limits, errors and report types."""
