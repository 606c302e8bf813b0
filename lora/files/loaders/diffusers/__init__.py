"""diffusers' `load_lora_weights`, as of 0.43.

Every pipeline takes diffusers' own form: one prefix, diffusers' paths, `lora_A` and `lora_B`. Some
convert other forms first, each with limits of its own.
"""

from .judging import judge
from .writing import spellings

TITLE = "diffusers"

__all__ = ["TITLE", "judge", "spellings"]
