"""The Lora value, its kinds of layer, limits, errors and report types.

Nothing here imports torch until a tensor is needed, so that `check` starts quickly.
"""
