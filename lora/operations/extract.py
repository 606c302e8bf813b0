"""A LoRA from the difference between two checkpoints."""

from collections import Counter
from collections.abc import Collection

import torch
from torch import Tensor

from ..core.dtypes import all_finite, dtype_name
from ..core.errors import LoraError
from ..core.limits import Limits
from ..core.reports import CutReport
from ..core.spelling import COMFY, Key, Spelling
from ..core.value import Lora
from ..families import is_text_encoder
from ..families.family import Shape
from ..families.fusion import fuse_vectors
from ..families.stems import dialect_style, read_stems
from ..files.checkpoints import Checkpoint, Weights
from ..files.kinds import is_matrix
from ..runtime.devices import Device
from ..runtime.engine import Progress
from ..spectral.factoring import Factoring, factoring_device


def extract(
    base: Checkpoint,
    tuned: Checkpoint,
    *,
    rank: int | None = None,
    energy: float | None = None,
    max_error: float | None = None,
    size_mb: float | None = None,
    dtype: torch.dtype | None = None,
    seed: int = 0,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> tuple[Lora, CutReport]:
    """The LoRA that turns `base` into `tuned`, as nearly as the limit allows.

    Each is a file, a folder or an index of shards, or a mapping of names to tensors, and is read
    one weight at a time. The error is against the dense difference. `dtype` is as for `resize`.
    """
    limits = Limits(rank, energy, max_error, size_mb)
    if not limits.given():
        raise LoraError("give a limit: rank, energy, max_error or size_mb")
    dtype_name(dtype or torch.float32)
    pair = _Pair(Weights(base, "the base"), Weights(tuned, "the tuned model"))
    inputs = [pair.base.name, pair.tuned.name]
    place = factoring_device(device, pair.base.values)
    factoring = Factoring(pair.change, limits, seed, place, backend, progress, inputs)
    factoring.warnings += pair.warnings()
    factoring.survey(pair.keys)
    if not factoring.found and not pair.vectors:
        raise LoraError("their weights are the same: there is nothing to extract", file=pair.files)

    names, spelling, vectors = pair.naming()
    step = {"command": "extract", "inputs": inputs, **limits.given(), "seed": seed}
    draft = Lora(
        {},
        vectors,
        name=pair.tuned.name,
        dtype=pair.dtypes.most_common(1)[0][0],
        notes=pair.notes(len(factoring.found)),
        recipe=(step,),
        spelling=spelling,
    )
    return factoring.finish(draft, names, dtype, "extract")


class _Pair:
    """The two checkpoints, and what is learnt of them while their differences are read."""

    def __init__(self, base: Weights, tuned: Weights) -> None:
        self.base, self.tuned, self.files = base, tuned, f"{base.name} and {tuned.name}"
        self.keys = sorted(base.keys & tuned.keys)
        self.shapes: dict[str, Shape] = {}  # of the matrices
        self.vectors: dict[str, Tensor] = {}  # the changes to all else
        self.dtypes: Counter[torch.dtype] = Counter()
        own = [
            sum(not is_text_encoder(key) for key in x) for x in (base.keys, tuned.keys, self.keys)
        ]
        if not self.keys or 2 * own[2] < min(own[:2]):
            samples = " and ".join(
                min(x.keys - {*self.keys}, default="none") for x in (base, tuned)
            )
            raise LoraError(
                f"they are different models, or one is in diffusers' format and the other is not: "
                f"they have {len(self.keys)} weights in common, and others such as {samples}",
                file=self.files,
            )

    def change(self, key: str, device: torch.device) -> Tensor | None:
        old, new = self.base.read(key, device), self.tuned.read(key, device)
        if old.shape != new.shape:
            shapes = " in the first, ".join("×".join(map(str, x.shape)) for x in (old, new))
            cause = f"they are different models: its shape is {shapes} in the second"
            raise LoraError(cause, file=self.files, layer=key)
        if not new.is_floating_point():
            return None  # positions and counters
        # An fp8 model's change deserves more digits than the model has.
        kept = old.dtype in (torch.float32, torch.bfloat16) and not self.base.scaled
        self.dtypes[old.dtype if kept else torch.float16] += old.numel()
        change = new.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        del new
        change.sub_(old.float() if old.dtype.itemsize == 1 else old)
        if is_matrix(change):
            self.shapes[key] = len(change), change[0].numel()
            # On a GPU, asking would cost more than finding no components.
            return change if change.is_cuda or change.any() else None
        if (change := change.cpu()).any():
            if not all_finite([change]):
                files = f"{self.base.name} or {self.tuned.name}"
                raise LoraError("its weights hold NaN or infinity", file=files, layer=key)
            self.vectors[key] = change
        return None

    def naming(self) -> tuple[dict[str, str], Spelling, dict[str, Tensor]]:
        """The matrices' names by their keys, the spelling of the result, and its vectors."""
        shapes = {_stem(key): None for key in self.vectors} | {
            _stem(key): shape for key, shape in self.shapes.items()
        }
        naming = read_stems(shapes)
        renamed = (naming.names[x] != x for x in shapes if not is_text_encoder(x))
        foreign = not self.base.native and naming.family is not None and any(renamed)
        stems = {x: x if foreign or is_text_encoder(x) else COMFY.prefix + x for x in shapes}
        if not foreign:
            naming = read_stems({stems[x]: shape for x, shape in shapes.items()})

        names, keys, vectors = {}, {}, {}
        for key in (*self.shapes, *self.vectors):
            stem = stems[_stem(key)]
            name, ending = naming.names[stem], ""
            if key in self.vectors:
                end, ending = ("bias", ".diff_b") if key.endswith(".bias") else ("weight", ".diff")
                name = f"{name}.{end}"
                vectors[name] = self.vectors[key]
            names[key] = name
            if not foreign or is_text_encoder(name):
                keys[name] = Key(stem, ending=ending)
        family = naming.family
        style = dialect_style("diffusers", family) if foreign else COMFY
        spelling = Spelling(style, keys, family.name if family else None, naming.families)
        return names, spelling, fuse_vectors(vectors, family) if family else vectors

    def warnings(self) -> list[str]:
        return [
            f"{_some(lone)} only in {one.name}, and left out."
            for one, other in ((self.base, self.tuned), (self.tuned, self.base))
            if (lone := one.keys - other.keys)
        ]

    def notes(self, changed: int) -> tuple[str, ...]:
        notes = []
        if same := len(self.shapes) - changed:
            notes.append(f"{same} layers are the same in both, and are left out.")
        if self.vectors:
            notes.append(f"{len(self.vectors)} biases and norms are kept as dense differences.")
        if self.tuned.others:
            notes.append(
                f"{_some(self.tuned.others)} of no part that a LoRA changes, and left out."
            )
        return tuple(notes)


def _stem(key: str) -> str:
    """What ComfyUI patches it by: a module's path, or the full name of a parameter of its own."""
    module, _, end = key.rpartition(".")
    return module if module and end in ("weight", "bias") else key


def _some(keys: Collection[str]) -> str:
    return f"{len(keys)} tensors, such as {min(keys)}, are"
