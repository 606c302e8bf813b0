"""What one loader does with one file, and the test of shapes that every loader makes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from ...core.reports import Verdict
from ..inventory import VECTORS, Inventory, Module


@dataclass
class Findings:
    """Each table lists the keys or stems that a cause applies to."""

    ignored: dict[str, list[str]] = field(default_factory=dict)
    misapplied: dict[str, list[str]] = field(default_factory=dict)  # loaded, but not as meant
    doubts: dict[str, list[str]] = field(default_factory=dict)
    fatal: bool = False  # The loader raises an error, and applies nothing.

    def ignore(self, keys: Iterable[str], cause: str, *, fatal: bool = False) -> None:
        """These keys have no effect. With `fatal`, they make the loader refuse the file."""
        if keys := list(keys):
            self.ignored.setdefault(cause, []).extend(keys)
            self.fatal |= fatal

    def misapply(self, cause: str, *stems: str) -> None:
        self.misapplied.setdefault(cause, []).extend(stems)

    def refuse(self, cause: str) -> None:
        """The loader refuses the file, and no single key is the cause."""
        self.misapply(cause)
        self.fatal = True

    def doubt(self, cause: str, *stems: str) -> None:
        """We do not know what the loader does with these stems, or else with the whole file."""
        self.doubts.setdefault(cause, []).extend(stems)

    @property
    def loads(self) -> bool | None:
        """False if we know of a problem, None if there may be one, and otherwise True."""
        return False if self.ignored or self.misapplied else None if self.doubts else True

    def verdict(self) -> Verdict:
        problems = ["The loader refuses the whole file."] if self.fatal else []
        for table, outcome, noun in (
            (self.ignored, "Not applied", "keys"),
            (self.misapplied, "Applied wrongly", "layers"),
            (self.doubts, "Not checked", "layers"),
        ):
            for cause, found in table.items():
                count = f"{len(found):,} {noun}, such as " if len(found) > 1 else ""
                text = f"{outcome}: {count}{min(found)}: {cause}" if found else cause
                problems.append(f"{text[0].upper()}{text[1:]}.")
        ignored = sorted({key for keys in self.ignored.values() for key in keys})
        return {"loads": self.loads, "ignored": ignored, "problems": problems}


def fits_model(module: Module, file: Inventory, found: Findings, *, fatal: bool = False) -> bool:
    """Whether the model, if we have one, has this module's weight in the right shape.

    What does not fit is recorded in `found`. That includes the module's biases and norms.
    """
    model, layer = file.model, module.layer
    if model and (model.has_encoders or not module.in_encoder):
        if model.find(module.name) is None:
            found.ignore(module.keys, f"{model.name} has no such weight")
            return False
        widens = "reshape_weight" in module.roles or module.name == file.widened
        if layer and not widens and not model.fits(module.name, layer.shape):
            found.ignore(module.keys, f"the weight has another shape in {model.name}", fatal=fatal)
            return False
    misfits = [module.roles[x] for x in module.vectors if not _vector_fits(module, x, file)]
    found.ignore(misfits, "its shape is not that of the tensor to change", fatal=fatal)
    return True


def _vector_fits(module: Module, role: str, file: Inventory) -> bool:
    shape, layer, model = file.manifest.shapes[module.roles[role]], module.layer, file.model
    is_bias = VECTORS[role] == "bias"
    if layer and is_bias:
        # A transposed convolution has its outputs on the second axis.
        return shape in ((layer.shape[0],), (layer.shape[1] // math.prod(layer.kernel),))
    if layer or not model or file.family.slice(module.name).part or role == "diff_m":
        return True
    wanted = model.shapes.get(model.find(module.name + ".bias" * is_bias) or "")
    return wanted in (None, (shape[0] if shape else 1, math.prod(shape[1:])))
