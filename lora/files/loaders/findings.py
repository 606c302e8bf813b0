"""What one loader does with one file, and the tests that every loader makes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.reports import Verdict
from ...core.spelling import Manifest
from ...families import encoders
from ...families.family import UNKNOWN, Family, Shape
from ...families.shapes import Size
from ..inventory import VECTORS, Inventory, Module


@dataclass
class Findings:
    """Each table lists the keys or stems that a cause applies to."""

    ignored: dict[str, list[str]] = field(default_factory=dict)
    misapplied: dict[str, list[str]] = field(default_factory=dict)  # loaded, but not as meant
    doubts: dict[str, list[str]] = field(default_factory=dict)
    assumptions: dict[str, list[str]] = field(default_factory=dict)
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

    def assume(self, cause: str, *stems: str) -> None:
        """These stems load into the model that they were trained on, but we do not know it."""
        self.assumptions.setdefault(cause, []).extend(stems)

    @property
    def loads(self) -> bool | None:
        """False if we know of a problem, None if there may be one, and otherwise True."""
        if self.ignored or self.misapplied:
            return False
        return None if self.doubts or self.assumptions else True

    def verdict(self) -> Verdict:
        problems = ["The loader refuses the whole file."] if self.fatal else []
        for table, outcome, noun in (
            (self.ignored, "Not applied", "keys"),
            (self.misapplied, "Applied wrongly", "layers"),
            (self.doubts | self.assumptions, "Not checked", "layers"),
        ):
            for cause, names in table.items():
                count = f"{len(names):,} {noun}, such as " if len(names) > 1 else ""
                text = f"{outcome}: {count}{min(names)}: {cause}" if names else cause
                problems.append(f"{text[0].upper()}{text[1:]}.")
        ignored = sorted({key for keys in self.ignored.values() for key in keys})
        return {"loads": self.loads, "ignored": ignored, "problems": problems}


class Opens(NamedTuple):
    """The extensions under which a program opens each kind of file. None stands for any."""

    safetensors: Sequence[str] | None = None
    torch: Sequence[str] | None = None
    padding: bool | None = False  # whether it allows zeros after the last tensor; None: sometimes

    def judge(self, manifest: Manifest, findings: Findings) -> None:
        is_torch, suffix = manifest.container != "safetensors", manifest.suffix.lower()
        kind, allowed = ("torch", self.torch) if is_torch else ("safetensors", self.safetensors)
        if allowed is not None and suffix not in allowed:
            only = f" only as {' or '.join(allowed)}" if allowed else " under no name"
            findings.refuse(f"it opens a {kind} file{only}")
        elif is_torch and suffix == ".safetensors":
            findings.refuse("it is a torch file with the name of a safetensors file")
        elif manifest.container == "nested":
            findings.doubt("the torch file holds more than named tensors")
        if manifest.padding and not self.padding:
            cause = "the safetensors library allows no bytes after the last tensor"
            record = findings.doubt if self.padding is None else findings.refuse
            record(cause)


def is_in_model(module: Module, file: Inventory) -> bool:
    """Whether we have the part of a real model that this module is for."""
    return bool(file.model and (file.model.has_encoders or not module.in_encoder))


def fits_model(module: Module, file: Inventory, findings: Findings, *, fatal: bool = False) -> bool:
    """Whether the model, if we have one, has this module's weight in the right shape.

    What does not fit is recorded in `findings`. That includes the module's biases and norms.
    """
    model, layer = file.model, module.layer
    if model and is_in_model(module, file):
        names = file.family.joined(module.name) or [module.name]
        # An ending may stand for a parameter of the module, which has no weight of its own.
        synonyms = file.family.synonyms.items()
        names = [f"{module.name}.{x}" for ending, x in synonyms if ending in module.roles] or names
        if not all(map(model.find, names)):
            findings.ignore(module.keys, f"{model.name} has no such weight")
            return False
        is_compared = layer and len(names) == 1 and not _widens(module, file)
        if layer and is_compared and not model.fits(module.name, layer.shape):
            findings.ignore(
                module.keys, f"the weight has another shape in {model.name}", fatal=fatal
            )
            return False
    misfits = [module.roles[x] for x in module.vectors if not _vector_fits(module, x, file)]
    findings.ignore(misfits, "its shape is not that of the tensor to change", fatal=fatal)
    return True


def _widens(module: Module, file: Inventory) -> bool:
    return "reshape_weight" in module.roles or module.name == file.widened


def _vector_fits(module: Module, role: str, file: Inventory) -> bool:
    shape, layer, model = file.manifest.shapes[module.roles[role]], module.layer, file.model
    is_bias = VECTORS[role] == "bias"
    if layer and is_bias:
        # A transposed convolution has its outputs on the second axis.
        return shape in ((layer.shape[0],), (layer.shape[1] // math.prod(layer.kernel),))
    if layer or not model or file.family.slice(module.name).part or role == "diff_m":
        return True
    wanted = model.shapes.get(model.find(module.name + ".bias" * is_bias) or "")
    return wanted in (None, _as_matrix(shape))


def _as_matrix(shape: tuple[int, ...]) -> Shape:
    return shape[0] if shape else 1, math.prod(shape[1:])


def judge_shapes(file: Inventory, findings: Findings) -> None:
    """Without a real model, the shapes must be those of one released size of the family."""
    groups: dict[str | None, list[Module]] = defaultdict(list)  # by encoder; None is the denoiser
    for module in file.modules:
        if not is_in_model(module, file) and not _widens(module, file):
            if module.in_encoder:
                encoder, path = encoders.split_name(module.name)
                groups[encoder].append(module._replace(name=path))
            elif module.name in file.family.paths:
                groups[None].append(module)
    for part, modules in groups.items():
        family = file.family if part is None else UNKNOWN
        sizes = family.shapes if part is None else encoders.sizes(part)
        tries = ([_fits_size(x, file, family, size) for x in modules] for size in sizes)
        unknown: list[bool | None] = [None] * len(modules)
        fits = max(tries, key=lambda x: x.count(True), default=unknown)
        is_released = fits.count(True) >= fits.count(False)
        model = family.name if part is None else part or "its text encoder"
        for module, fit in zip(modules, fits, strict=True):
            if fit is False and is_released:
                findings.doubt(f"in {model}, we know no such layer beside the others", module.stem)
            elif not fit:
                findings.assume(f"we know no size of {model} with this shape", module.stem)


def _fits_size(module: Module, file: Inventory, family: Family, size: Size) -> bool | None:
    """None if we do not know the shape of the module's weight."""
    if not (weights := [x.shape for x in family.weights(module.name, size)]):
        return None
    for role in module.roles.keys() & {*VECTORS, "set_weight"} if not module.layer else ():
        shape, is_bias = file.manifest.shapes[module.roles[role]], VECTORS.get(role) == "bias"
        weights = [x for x in weights if _as_matrix(shape) == ((x[0], 1) if is_bias else x)]
    has_shape = module.layer.shape in weights if module.layer else bool(weights)
    return has_shape and size.has_block(module.name)
