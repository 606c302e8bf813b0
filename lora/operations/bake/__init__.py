"""Baking LoRAs into a checkpoint: `placing`, `conversion` and `planning` prepare for `baking`."""
