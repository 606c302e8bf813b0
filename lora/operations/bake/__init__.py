"""Baking LoRAs into a checkpoint: `planning` says what goes where, and `baking` writes it."""
