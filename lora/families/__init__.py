"""Layer names: one name for each weight, however a trainer spelled it. Nothing imports torch."""

from .encoders import is_text_encoder
from .matching import common_form
from .names import DIALECTS

__all__ = ["DIALECTS", "common_form", "is_text_encoder"]
