"""Layer names: one name for a weight, whichever trainer spelled it."""

from .encoders import is_text_encoder
from .matching import common_form
from .places import place
from .stems import DIALECTS

__all__ = ["DIALECTS", "common_form", "is_text_encoder", "place"]
