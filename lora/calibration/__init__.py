"""Watching a running model: a LoRA beside its modules, their inputs, and their sensitivity."""
