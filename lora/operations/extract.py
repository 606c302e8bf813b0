"""A LoRA from the difference between two checkpoints."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..core.errors import LoraError, in_file
from ..core.limits import Limits
from ..core.notes import Note, note, warning
from ..core.reports import ResizeReport
from ..core.spelling import COMFY, BaseModel, Key, Spelling
from ..core.value import Lora
from ..families import is_text_encoder
from ..families.family import Shape
from ..families.names import dialect_style, recognise
from ..families.rows import fuse_biases
from ..families.transposed import FAN_IN_FAN_OUT
from ..files.checkpoints import Checkpoint, Weights
from ..files.kinds import is_matrix
from ..runtime.devices import Device
from ..runtime.dtypes import all_finite, dtype_name
from ..runtime.job import Job, Progress, Run, run_job
from ..spectral import dense
from ..spectral.noise import Noise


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
) -> tuple[Lora, ResizeReport]:
    """The LoRA that turns `base` into `tuned`, as nearly as the limit allows.

    Each is a file, a folder or an index of shards, or a mapping of names to tensors, and is read
    one weight at a time. `seed` fixes the random search for the components. The other arguments are
    as for `resize`. Returns the LoRA and a report, whose error is against the dense difference.
    """
    limits = Limits(rank, energy, max_error, size_mb, dtype=dtype)
    return extract_lora(base, tuned, limits, Run(device, backend, progress), seed)


def extract_lora(
    base: Checkpoint, tuned: Checkpoint, limits: Limits, run: Run, seed: int = 0
) -> tuple[Lora, ResizeReport]:
    dtype_name(limits.required().dtype or torch.float32)
    old, new = Weights.open(base, "the base"), Weights.open(tuned, "the tuned model")
    for weights in (old, new):
        with in_file(weights.name):
            weights.quantisation.check_readable()
    pair = _Pair(old.stored_like(new), new.stored_like(old))
    keys = pair.common_keys()
    search = dense.Search(
        pair.change, limits, seed, [pair.base.name, pair.tuned.name], noise=pair.noise
    )

    def work(job: Job) -> tuple[Lora, ResizeReport]:
        search.first_pass(job, keys)
        if not search.layers and not pair.vectors:
            cause = "their weights are the same: there is nothing to extract"
            if search.noisy:
                cause = "they differ by no more than the rounding of the one in fp8"
            raise LoraError(cause, file=pair.files)
        names, spelling, base_model, vectors = pair.naming()
        all_but_layers = Lora(
            {},
            vectors,
            name=pair.tuned.name,
            dtype=pair.dtypes.most_common(1)[0][0],
            messages=pair.notes(len(search.layers.keys() | search.noisy)),
            spelling=spelling,
            base=base_model,
        )
        job.notes += pair.warnings()
        if search.noisy:
            empty = len(search.noisy - search.layers.keys())
            text = (
                f"One checkpoint is rounded to fp8, so {len(search.noisy)} layers stop at the "
                f"noise floor, and {empty} of them have nothing above it. The error is of what "
                "lies above that floor. A checkpoint in 16 bits would show more."
            )
            job.notes.append(warning("noise_floor", text, sorted(search.noisy)))
        return search.truncate(job, names, all_but_layers, "extract")

    return run_job(work, dense.workload(pair.base.values), run)


@dataclass
class _Pair:
    """The two checkpoints, and what is learnt of them while their differences are read."""

    base: Weights
    tuned: Weights
    shapes: dict[str, Shape] = field(default_factory=dict)  # of the matrices
    vectors: dict[str, Tensor] = field(default_factory=dict)  # the changes to all else
    dtypes: Counter[torch.dtype] = field(default_factory=Counter)  # how many values suit each
    noise: dict[str, Noise] = field(default_factory=dict)  # where just one weight is in fp8

    @property
    def files(self) -> str:
        return f"{self.base.name} and {self.tuned.name}"

    def common_keys(self) -> list[str]:
        """Refuses two models that have under half of their own weights in common."""
        both = self.base.keys & self.tuned.keys
        in_base, in_tuned, in_both = (
            sum(not is_text_encoder(key) for key in keys)
            for keys in (self.base.keys, self.tuned.keys, both)
        )
        if not both or 2 * in_both < min(in_base, in_tuned):
            samples = (min(x.keys - both, default="none") for x in (self.base, self.tuned))
            raise LoraError(
                "they are different models, or one is in diffusers' format and the other is not: "
                f"they have {len(both)} weights in common, and others such as "
                + " and ".join(samples),
                file=self.files,
            )
        return sorted(both)

    def change(self, key: str, device: torch.device) -> Tensor | None:
        old, new = self.base.read(key, device), self.tuned.read(key, device)
        if old.shape != new.shape:
            shapes = " in the first, ".join("×".join(map(str, x.shape)) for x in (old, new))
            cause = f"they are different models: its shape is {shapes} in the second"
            raise LoraError(cause, file=self.files, layer=key)
        if not new.is_floating_point():
            return None  # positions and counters
        # A quantised model's change deserves more digits than the model has.
        quantised = self.base.scaled or self.base.in_integers(key)
        kept = old.dtype in (torch.float32, torch.bfloat16) and not quantised
        self.dtypes[old.dtype if kept else torch.float16] += old.numel()
        rounded = [x for x, file in ((old, self.base), (new, self.tuned)) if file.in_fp8(key, x)]
        noise = Noise.of(rounded[0]) if len(rounded) == 1 else None
        del rounded
        change = new.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        del new
        change.sub_(old.float() if old.dtype.itemsize == 1 else old)
        if is_matrix(change.shape):
            self.shapes[key] = len(change), change[0].numel()
            if noise:
                self.noise[key] = noise
            # On a GPU, asking would cost more than finding no components.
            return change if change.is_cuda or change.any() else None
        if (change := change.cpu()).any():
            if not all_finite([change]):
                files = f"{self.base.name} or {self.tuned.name}"
                raise LoraError("its weights hold NaN or infinity", file=files, layer=key)
            if not (noise and noise.explains(float(change.square().sum()))):
                self.vectors[key] = change
        return None

    def naming(self) -> tuple[dict[str, str], Spelling, BaseModel, dict[str, Tensor]]:
        """The matrices' names by their keys, and the result's spelling, base and vectors."""
        shapes = {_stem(key): None for key in self.vectors} | {
            _stem(key): shape for key, shape in self.shapes.items()
        }
        naming = recognise(shapes)
        renamed = (naming.names[x] != x for x in shapes if not is_text_encoder(x))
        foreign = not self.base.native and bool(naming.family) and any(renamed)
        stems = {x: x if foreign or is_text_encoder(x) else COMFY.prefix + x for x in shapes}
        if not foreign:
            naming = recognise({stems[x]: shape for x, shape in shapes.items()})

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
        base = naming.base._replace(wrapper=self.base.wrapper)
        config = {FAN_IN_FAN_OUT: True} if self.base.transposed else {}
        return names, Spelling(style, keys, config), base, fuse_biases(vectors, family)

    def warnings(self) -> list[Note]:
        warnings = [
            warning("only_in_one", f"{_some(lone)} only in {one.name}, and left out.", sorted(lone))
            for one, other in ((self.base, self.tuned), (self.tuned, self.base))
            if (lone := one.keys - other.keys)
        ]
        if rounded := [
            k for k in self.shapes if self.base.in_integers(k) or self.tuned.in_integers(k)
        ]:
            text = (
                f"{_some(rounded)} stored as integers. The noise of that rounding counts as a part "
                "of the difference, and so of the error."
            )
            warnings.append(warning("integer_weights", text, rounded))
        return warnings

    def notes(self, changed: int) -> tuple[Note, ...]:
        notes = []
        if same := len(self.shapes) - changed:
            text = f"{same} layers are the same in both, and are left out."
            notes.append(note("unchanged_layers", text))
        if self.vectors:
            text = f"{len(self.vectors)} biases and norms are kept as dense differences."
            notes.append(note("dense_vectors", text))
        if self.tuned.others:
            text = f"{_some(self.tuned.others)} of no part that a LoRA changes, and left out."
            notes.append(note("outside_the_model", text))
        return tuple(notes)


def _stem(key: str) -> str:
    """What ComfyUI patches it by: a module's path, or the full name of a parameter of its own."""
    module, _, end = key.rpartition(".")
    return module if module and end in ("weight", "bias") else key


def _some(keys: Collection[str]) -> str:
    return f"{len(keys)} tensors, such as {min(keys)}, are"
