"""Whether a file's tensors have the shapes of the model's, which every loader needs."""

import math

from ...families.model import Model
from ..keys import VECTORS
from ..peft import stores_transposed
from .findings import Findings
from .listing import Listing, Module


def fits_model(module: Module, listing: Listing, found: Findings, *, fatal: bool = False) -> bool:
    """Whether the listing's model, if it has one, has this module's weight in the right shape.

    Its biases and norms are checked too, and entered in `found` if they do not fit.
    """
    model = listing.model
    if model and module.in_encoder and not model.has_encoders:
        model = None
    if model and model.find(module.name) is None:
        found.ignore(module.keys, f"{model.name} has no such weight")
        return False
    if model and not layer_fits(module, model, listing) and not _is_widened(module, listing):
        found.ignore(module.keys, f"the weight has another shape in {model.name}", fatal=fatal)
        return False
    for role in VECTORS.keys() & module.roles.keys():
        if not _vector_fits(module, role, listing):
            found.ignore(
                [module.roles[role]], "its shape is not that of the tensor to change", fatal=fatal
            )
    return True


def layer_fits(module: Module, model: Model, listing: Listing) -> bool:
    """Whether the module's layer, if it has one, has the shape of its weight in the model."""
    if not module.layer or model.fits(module.name, module.layer.shape):
        return True
    may_be_transposed = stores_transposed(listing.manifest.config or {})
    return may_be_transposed and model.fits(module.name, module.layer.shape[::-1])


def _vector_fits(module: Module, role: str, listing: Listing) -> bool:
    shape, layer, model = listing.manifest.shapes[module.roles[role]], module.layer, listing.model
    is_bias = VECTORS[role] == "bias"
    if layer and is_bias:
        # A transposed convolution has its outputs on the second axis.
        lengths = layer.shape[0], layer.shape[1] // math.prod(layer.kernel)
        return len(shape) == 1 and shape[0] in lengths
    if layer or not model or ":" in module.name or role == "diff_m":
        return True
    wanted = model.shapes.get(model.find(module.name + ".bias" * is_bias) or "")
    return wanted is None or wanted == (shape[0] if shape else 1, math.prod(shape[1:]))


def _is_widened(module: Module, listing: Listing) -> bool:
    """Whether the file tells the loader to give this layer more inputs than the model has."""
    control = listing.family.fields.get("control") if listing.family else None
    is_control = control and control["widens"] == module.name
    replaces = is_control and any("set_weight" in x for x in listing.keys.modules.values())
    return "reshape_weight" in module.roles or bool(replaces)
