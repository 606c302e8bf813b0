"""A LoRA from the difference between two checkpoints."""

import math
import statistics
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor

from ..core.accounting import energy_of, refuse_omissions
from ..core.errors import LoraError, in_file
from ..core.limits import Limits
from ..core.notes import Note, note, warning
from ..core.reports import ExtractReport, ResizeReport, with_notes
from ..core.spelling import COMFY, Key, Spelling
from ..core.value import Lora, Omission
from ..families import encoders, is_text_encoder, trained
from ..families.family import Shape
from ..families.names import dialect_style, recognise
from ..families.rows import fuse_biases
from ..families.transposed import FAN_IN_FAN_OUT
from ..files.checkpoints import Checkpoint, Weights
from ..files.checkpoints.formats.format import Format
from ..files.checkpoints.pairing import Pairing
from ..files.kinds import is_matrix
from ..runtime.devices import CPU, Device
from ..runtime.dtypes import all_finite, dtype_name
from ..runtime.job import Job, Progress, Run, run_job
from ..spectral import dense
from ..spectral.noise import Noise, RoundingSample, float_steps
from ..spectral.quantising import significant_bits

# A fine-tune may widen its first layer, or resize its embedding, its head and the head's bias.
_MOST_RESIZED = 4
_MOST_TABLE_VALUES = 2**20  # A parameter that is no module's weight is kept whole up to this size.
_MUCH_NOISE = 0.25
_Kind = Format | torch.dtype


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
    partial: bool = False,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> tuple[Lora, ExtractReport]:
    """The LoRA that turns `base` into `tuned`, as nearly as the limit allows.

    Each is a file, a folder or an index of shards, or a mapping of names to tensors, and is read
    one weight at a time. `seed` fixes the random search for the components. With `partial`, it goes
    on without the differences that no LoRA can hold. The other arguments are as for `resize`.
    Returns the LoRA and a report, whose error is against the stored difference.
    """
    limits = Limits(rank, energy, max_error, size_mb, dtype=dtype)
    return extract_lora(base, tuned, limits, Run(device, backend, progress), seed, partial)


def extract_lora(
    base: Checkpoint,
    tuned: Checkpoint,
    limits: Limits,
    run: Run,
    seed: int = 0,
    partial: bool = False,
) -> tuple[Lora, ExtractReport]:
    dtype_name(limits.required().dtype or torch.float32)
    old, new = Weights.open(base, "the base"), Weights.open(tuned, "the tuned model")
    for weights in (old, new):
        with in_file(weights.name):
            weights.quantisation.check_readable()
    pairing = Pairing.of(old, new)
    differences = _Differences(pairing, _lone_omissions(pairing, partial))
    about = {"hashes": [old.hash, new.hash], **({"partial": True} if partial else {})}
    search = dense.Search(
        differences.change, limits, seed, [old.name, new.name], about, noise=differences.noise
    )

    def work(job: Job) -> tuple[Lora, ExtractReport]:
        search.first_pass(job, pairing.pairs)
        differences.check_shapes(compared=len(differences.shapes))
        differences.check_order()
        refuse_omissions([*differences.omissions.values()], partial)
        if not search.layers and not differences.vectors:
            cause = "their weights are the same: there is nothing to extract"
            if search.noisy:
                cause = "they differ by no more than the rounding of the quantised one"
            raise LoraError(cause, file=pairing.files)
        names, template = _without_layers(differences, search.layers)
        job.notes += [*_notes(differences, search), *_warnings(differences, search)]
        lora, report = search.truncate(job, names, template, "extract")
        noise, notes = _noise(differences, search, names, report), []
        if noise > _MUCH_NOISE and not search.noisy:
            text = (
                f"About {noise:.0%} of the stored difference is the rounding of the checkpoints, "
                "and the error includes it. A higher rank would mostly keep more of that noise."
            )
            notes.append(warning("rounding_noise", text))
        return lora, {**with_notes(report, notes), "noise": noise}

    return run_job(work, dense.workload(old.values), run)


def _lone_omissions(pairing: Pairing, partial: bool) -> dict[str, Omission]:
    """A weight that only one checkpoint has is a change of its own size, which no LoRA can make."""
    cause = "only {} has it, so the two may be different models, or in different formats"
    omissions = [Omission(pairing.files, k, cause.format(x.name), 0.0) for x, k in pairing.lone]
    refuse_omissions(omissions, partial)
    return {
        key: omission._replace(energy=energy_of(weights.read(key, CPU)))
        for omission, (weights, key) in zip(omissions, pairing.lone, strict=True)
    }


@dataclass
class _Differences:
    """What is learnt of two checkpoints while their differences are read. All is by key."""

    pairing: Pairing
    omissions: dict[str, Omission]
    shapes: dict[str, Shape] = field(default_factory=dict)  # of the matrices, in the base
    vectors: dict[str, Tensor] = field(default_factory=dict)  # the changes to all else
    originals: dict[str, Tensor] = field(default_factory=dict)  # the base's values of all else
    resized: dict[str, tuple[torch.Size, torch.Size]] = field(default_factory=dict)  # old and new
    dtypes: Counter[torch.dtype] = field(default_factory=Counter)  # how many values suit each
    noise: dict[str, Noise] = field(default_factory=dict)  # where one weight is much coarser
    samples: dict[str, RoundingSample] = field(default_factory=dict)  # of all other matrices
    # Where the two formats name a matrix differently, its change as a share of its norm.
    sizes: dict[str, float] = field(default_factory=dict)

    def change(self, key: str, device: torch.device) -> Tensor | None:
        """The change of a matrix. Any other change is kept here."""
        base, tuned, tuned_key = self.pairing.base, self.pairing.tuned, self.pairing.tuned_key(key)
        old, new = base.read(key, device), self.pairing.read_tuned(key, device)
        if not (old.is_floating_point() and new.is_floating_point()):
            return None  # positions and counters
        kinds = base.format_of(key) or old.dtype, tuned.format_of(tuned_key) or new.dtype
        # A quantised model's change deserves more digits than the model has.
        kept = kinds[0] in (torch.float32, torch.bfloat16) and not base.quantisation.scales
        self.dtypes[old.dtype if kept else torch.float16] += old.numel()
        if old.shape[:1] == new.shape[:1] and old.numel() == new.numel():
            new = new.reshape(old.shape)  # A linear layer may be stored as a convolution.
        elif (widened := self._widened(key, old, new)) is None:
            return None
        else:
            old = widened
        if key in base.outside:
            self._compare_outside(key, old, new)
            return None

        is_small_table = _stem(key) == key and old.numel() <= _MOST_TABLE_VALUES
        is_layer = is_matrix(old.shape) and not is_small_table
        noise = self._rounding(key, old, new, kinds, is_layer)
        change = new.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        del new
        change.sub_(old.float() if old.dtype.itemsize == 1 else old)
        if is_layer and self.pairing.pairs[key] != key:
            self.sizes[key] = float(change.norm() / old.float().norm().clamp(min=1e-30))
        if is_layer:
            shape = self.resized[key][0] if key in self.resized else change.shape
            self.shapes[key] = shape[0], math.prod(shape[1:])
            if noise:
                self.noise[key] = noise
            # On a GPU, asking would cost more than finding no components.
            return change if change.is_cuda or change.any() else None
        self.originals[key] = old.to(CPU, copy=True)
        if (change := change.cpu()).any():
            if not all_finite([change]):
                files = f"{base.name} or {tuned.name}"
                raise LoraError("its weights hold NaN or infinity", file=files, layer=key)
            if not (noise and noise.explains(float(change.square().sum()))):
                self.vectors[key] = change
        return None

    def _rounding(
        self, key: str, old: Tensor, new: Tensor, kinds: tuple[_Kind, _Kind], is_layer: bool
    ) -> Noise | None:
        """The noise of weights that are quantised, unless both are so alike: then it may cancel."""
        readers = self.pairing.base.steps, self.pairing.tuned_steps
        bits = significant_bits(kinds[0]), significant_bits(kinds[1])
        coarse = [i for i, x in enumerate(kinds) if isinstance(x, Format) or x.itemsize == 1]

        def steps(side: int) -> Tensor:
            if isinstance(kinds[side], Format):
                return readers[side](key, old.device)
            return float_steps((old, new)[side])

        if len(coarse) == 1 or (coarse and bits[0] != bits[1]):
            return reduce(Noise.plus, (Noise.of(steps(side)) for side in coarse))
        if is_layer:
            own = steps(1) if isinstance(kinds[1], Format) else None
            self.samples[key] = RoundingSample.of(old, new, bits, own)
        return None

    def check_shapes(self, compared: float = math.inf) -> None:
        """Refuses two models that differ in the shapes of many weights, or of all `compared`."""
        if len(self.resized) > _MOST_RESIZED or len(self.resized) >= max(compared, 1):
            key = next(iter(self.resized))
            cause = f"they are different models: {self._shapes_text(key)}"
            raise LoraError(cause, file=self.pairing.files, layer=key)

    def check_order(self) -> None:
        """Refuses a matrix that looks shuffled: unrelated in the two formats, unlike the others."""
        key = max(self.sizes, key=self.sizes.__getitem__, default="")
        if key and 1 < self.sizes[key] < 2 and statistics.median(self.sizes.values()) < 0.5:
            cause = "the two formats seem to order its values differently: use one format for both"
            raise LoraError(cause, file=self.pairing.files, layer=key)

    def _widened(self, key: str, old: Tensor, new: Tensor) -> Tensor | None:
        """The base's weight with zeros for new inputs or new tokens. No other new shape will do."""
        self.resized[key] = old.shape, new.shape
        self.check_shapes()
        axis = 0 if trained.has_a_row_per_token(key.removesuffix(".weight")) else 1
        others = [shape[:axis] + shape[axis + 1 :] for shape in (old.shape, new.shape)]
        is_alike = (
            key.endswith(".weight")
            and is_matrix(old.shape)
            and old.ndim == new.ndim
            and others[0] == others[1]
        )
        tuned = self.pairing.tuned.format_of(self.pairing.tuned_key(key))
        if not is_alike or old.shape[axis] > new.shape[axis] or (tuned and tuned.may_be_padded):
            self._leave_out(key, self._shapes_text(key), new)
            return None
        widened = old.new_zeros(new.shape)
        widened.narrow(axis, 0, old.shape[axis]).copy_(old)
        return widened

    def _compare_outside(self, key: str, old: Tensor, new: Tensor) -> None:
        """A copy in a narrower dtype is no change."""
        same = (a.to(b.dtype).float().equal(b.float()) for a, b in ((old, new), (new, old)))
        if not any(same):
            cause = "it has changed, but it is outside the model, where ComfyUI applies no LoRA"
            self._leave_out(key, cause, new.float() - old.float())

    def _leave_out(self, key: str, cause: str, change: Tensor) -> None:
        self.omissions[key] = Omission(self.pairing.files, key, cause, energy_of(change))

    def _shapes_text(self, key: str) -> str:
        old, new = ("×".join(map(str, shape)) for shape in self.resized[key])
        return f"its shape is {old} in the first, {new} in the second"


def _without_layers(
    differences: _Differences, changed: Collection[str]
) -> tuple[dict[str, str], Lora]:
    """The matrices' names by their keys, and all of the result except its layers."""
    base = differences.pairing.base
    shapes = {_stem(key): None for key in differences.originals} | {
        _stem(key): shape for key, shape in differences.shapes.items()
    }
    naming = recognise(shapes)
    renamed = (naming.names[x] != x for x in shapes if not is_text_encoder(x))
    foreign = not base.native and bool(naming.family) and any(renamed)
    stems = {x: x if foreign or is_text_encoder(x) else COMFY.prefix + x for x in shapes}
    if not foreign:
        naming = recognise({stems[x]: shape for x, shape in shapes.items()})
    family, style = naming.family, dialect_style("diffusers", naming.family) if foreign else COMFY
    if family.processors:  # A1111 and InvokeAI load only kohya's keys for these UNets.
        style = dialect_style("kohya", family)
    is_t5_encoder = "shared" in shapes and not any(x.startswith("decoder.") for x in shapes)

    names, keys = {}, {}
    for key in (*differences.shapes, *differences.originals):
        stem, ending = stems[_stem(key)], ""
        name = layer = naming.names[stem]
        if key in differences.originals:
            end, ending = ("bias", ".diff_b") if key.endswith(".bias") else ("weight", ".diff")
            name = f"{layer}.{end}"
        names[key] = name
        if is_t5_encoder and not family:
            keys[name] = Key(encoders.layer_name("", layer), ending=ending)
        elif style == COMFY and not foreign:
            keys[name] = Key(stem, ending=ending, loads=naming.loads[stem] is not False)
        elif is_text_encoder(name) and not family.processors:
            keys[name] = Key(stem, ending=ending)
    carried = {}
    for key in (key for key in differences.resized if key in changed):
        name = f"{names[key]}.reshape_weight"
        carried[name] = torch.tensor(differences.resized[key][1])
        keys[name] = Key(stems[_stem(key)], ending=".reshape_weight")

    vectors = fuse_biases({names[key]: x for key, x in differences.vectors.items()}, family)
    used = {*vectors, *carried, *(names[key] for key in changed)}
    originals = {names[key]: x for key, x in differences.originals.items()} if vectors else {}
    parameters = {
        name.removesuffix(".weight"): base.wrapper + key if foreign or not family else ""
        for key, name in names.items()
        if _stem(key) == key
    }
    config = {FAN_IN_FAN_OUT: True} if base.transposed else {}
    keys = {name: key for name, key in keys.items() if name in used}
    return names, Lora(
        {},
        vectors,
        carried,
        name=differences.pairing.tuned.name,
        dtype=differences.dtypes.most_common(1)[0][0],
        spelling=Spelling(style, keys, config, originals=originals, parameters=parameters),
        base=naming.base._replace(wrapper=base.wrapper),
        left_out=tuple(differences.omissions.values()),
    )


def _noise(
    differences: _Differences, search: dense.Search, names: dict[str, str], report: ResizeReport
) -> float:
    """The share of the stored difference that is rounding."""
    norms = {layer["name"]: layer["norm"] for layer in report["layers"]}
    noise = total = 0.0
    for key in differences.shapes:
        energy = norms[names[key]] ** 2 if key in search.layers else search.noisy.get(key, 0.0)
        if key in search.noisy:
            noise += min(differences.noise[key].energy, search.noisy[key])
        elif energy and key in differences.samples:
            noise += energy * differences.samples[key].share_of_energy()
        total += energy
    return math.sqrt(noise / total) if total else 0.0


def _warnings(differences: _Differences, search: dense.Search) -> Iterator[Note]:
    pairing = differences.pairing
    for one in (pairing.base, pairing.tuned):
        if keys := sorted(key for weights, key in pairing.uncompared if weights is one):
            text = f"{_some(keys)} of a part that only {one.name} has, and are not compared."
            yield warning("only_in_one", text, keys)
    if search.noisy:
        empty = len(search.noisy.keys() - search.layers.keys())
        text = (
            f"A checkpoint is quantised, so {len(search.noisy)} layers stop at the noise "
            f"floor, and {empty} of them have nothing above it. The error includes that noise, "
            "and a limit does not. A checkpoint in 16 bits would show more."
        )
        yield warning("noise_floor", text, sorted(search.noisy))


def _notes(differences: _Differences, search: dense.Search) -> Iterator[Note]:
    if same := len(differences.shapes.keys() - search.layers.keys() - search.noisy.keys()):
        yield note("unchanged_layers", f"{same} layers are the same in both, and are left out.")
    if differences.vectors:
        text = f"Changes to biases and norms are kept whole: {len(differences.vectors)}."
        yield note("dense_vectors", text)
    if widened := [key for key in differences.resized if key in search.layers]:
        text = f"{_some(widened)} larger in the tuned model, so the LoRA widens them."
        yield note("widened", text, widened)
    if skipped := set(differences.pairing.skipped):
        text = (
            f"{_some(skipped)} outside an extraction, as index buffers, a VAE and EMA weights are."
        )
        yield note("outside_the_model", text)


def _stem(key: str) -> str:
    """What ComfyUI patches it by: a module's path, or the full name of a parameter of its own."""
    module, _, end = key.rpartition(".")
    return module if module and end in ("weight", "bias") else key


def _some(keys: Collection[str]) -> str:
    return f"{len(keys)} tensors, such as {min(keys)}, are"
