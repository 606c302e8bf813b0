"""Baking LoRAs into a checkpoint: `placing` and `planning` prepare what `baking` writes."""
