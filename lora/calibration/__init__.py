"""Watching a running model: its calls, each layer's inputs, and its sensitivity to each layer."""
