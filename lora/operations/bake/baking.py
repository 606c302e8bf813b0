"""Writing a checkpoint with LoRAs added to its weights."""

import functools
import math
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from numbers import Integral
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch

from ...core.arguments import check_loras, check_path, weight_list
from ...core.errors import LoraError, in_file
from ...core.notes import Note, first_few, note, warning
from ...core.reports import BakeReport, Survival
from ...core.value import Lora
from ...files.checkpoints import Weights, rewriting
from ...files.checkpoints.formats import TARGETS
from ...files.checkpoints.formats.format import Format
from ...files.checkpoints.rewriting import rewrite
from ...files.outputs import OutputPlan
from ...files.transaction import Transaction
from ...runtime.devices import Device
from ...runtime.dtypes import DTYPES
from ...runtime.job import Job, Progress, Run, run_job
from ...runtime.transfer import read_ahead
from ...spectral import dense
from ...spectral.dora import check_meaning, meaning_notes
from . import planning
from .conversion import Conversion, Kind, in_gguf
from .placing import Placement
from .tensors import NewTensors

KINDS: dict[str, Kind] = {**DTYPES, **TARGETS}  # what `dtype` may be, by name
_LEAST_SURVIVED = 0.9  # of the LoRAs' strength; less gives a warning
# These are multiples of the format's own noise. Stochastic rounding has up to √2 times that.
_NOTABLE_NOISE, _TOO_MUCH_NOISE = 0.5, 2.0


class BakeOptions(NamedTuple):
    """`bake` explains these."""

    dtype: torch.dtype | str | None = None
    seed: int = 0
    dora: str | None = None
    partial: bool = False
    force: bool = False
    architecture: str | None = None


def bake(
    checkpoint: str | os.PathLike[str],
    loras: Sequence[Lora],
    path: str | os.PathLike[str],
    weights: Sequence[float] | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    architecture: str | None = None,
    seed: int = 0,
    dora: str | None = None,
    partial: bool = False,
    force: bool = False,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> BakeReport:
    """Write base + Σ weight · ΔW, one tensor at a time. All else is copied byte for byte.

    Args:
        checkpoint: A safetensors or GGUF file, an index, or the folder of a model or pipeline.
        loras: The LoRAs, which apply in turn. Each of their tensors needs a place in the model.
        path: The new file, or a new folder. It appears whole or not at all.
        weights: One for each LoRA, 1 by default.
        dtype: By default each tensor keeps its format. A float dtype is for the matrices that
            change. These quantise the whole model: "q4_k", "q5_k", "q6_k" and "q8_0" into a GGUF
            file; "nvfp4", "mxfp8", "int8" and "fp8_scaled" into a safetensors file for ComfyUI.
        architecture: What a new GGUF file states as its architecture. Known models need none.
        seed: Fixes the stochastic rounding.
        dora: "trainer" or "comfyui": whose meaning a DoRA has, where the two differ. By default it
            is the trainer's, with a warning.
        partial: Go on without the tensors that have no place. The report counts them.
        force: Replace existing files, though never the checkpoint.

    The other arguments are as for `resize`. Returns a report of how much of the LoRAs survived
    the rounding, and how much noise came with it.
    """
    options = BakeOptions(dtype, seed, dora, partial, force, architecture)
    return bake_loras(checkpoint, loras, path, weights, options, Run(device, backend, progress))


def bake_loras(
    checkpoint: str | os.PathLike[str],
    loras: Sequence[Lora],
    path: str | os.PathLike[str],
    weights: Sequence[float] | None,
    options: BakeOptions,
    run: Run,
    dora_strengths: Sequence[Sequence[float]] | None = None,
) -> BakeReport:
    """`dora_strengths` has for each LoRA what `Placement.add` takes."""
    dtype, seed, dora, partial, force, architecture = options
    check_path(checkpoint)
    check_loras(loras)
    check_path(path)
    if not isinstance(seed, Integral):
        raise LoraError(f"seed must be a whole number, not {seed!r}")
    weights = [1.0] * len(loras) if weights is None else weight_list(weights)
    if len(weights) != len(loras) or not all(map(math.isfinite, weights)):
        raise LoraError(f"each of the {len(loras)} LoRAs needs one finite weight, not {weights}")
    kind = KINDS.get(dtype.lower()) if isinstance(dtype, str) else dtype
    if dtype is not None and kind not in KINDS.values():
        raise LoraError(f"dtype must be one of {', '.join(KINDS)}, not {dtype!r}")
    check_meaning(dora)
    base = Weights.open(checkpoint, "the checkpoint")
    if base.slots.keys() != base.quantisation.tensors.keys():
        raise LoraError("it is a torch file: convert it to safetensors first", file=base.name)
    with in_file(base.name):
        conversion = Conversion.of(base, kind, architecture) if isinstance(kind, Format) else None
    if architecture and not (conversion and conversion.architecture):
        raise LoraError("an architecture is only for a new GGUF file, with a dtype such as q4_k")
    placement = Placement(base, partial)
    for lora, weight, own in zip(loras, weights, dora_strengths or [()] * len(loras), strict=True):
        if weight:
            placement.add(lora, weight, own)
    changes = planning.changes(placement, conversion if isinstance(kind, Format) else kind)

    layouts = planning.layouts(base, changes, conversion)
    with in_file(base.name):
        if conversion and not in_gguf(base):
            copy = rewriting.plan_one_file(layouts[0], path, is_gguf=bool(conversion.architecture))
        else:
            copy = rewriting.plan_copy(base, layouts, path)
    plan = OutputPlan(force, [file.source.path for file in base.containers])
    for target in (*copy.weights, *copy.beside):
        plan.add_file(target)
    rewriting.check_room(copy.weights[0], copy.size)
    size = sum(layout.size for layout in layouts)
    replaced = {part for key, x in changes.items() for part in planning.parts_of(key, x, base)}
    order = [key for layout in layouts for key in layout.slots if key in changes]

    def work(job: Job) -> BakeReport:
        tensors = NewTensors(job, base, changes, int(seed), dora)
        advance = functools.partial(job.advance, total=size)
        stored = read_ahead(tensors.read, order, job.device)

        def make(key: str) -> dict[str, torch.Tensor]:
            return tensors.make(key, next(stored)) if key in changes else {}

        with in_file(Path(path).name), Transaction(force) as transaction, closing(stored):
            for new, target in zip(layouts, copy.weights, strict=True):
                with transaction.create(target) as file:
                    rewrite(file, base, new, replaced, make, advance)
            for target, content in copy.beside.items():
                with transaction.create(target) as file:
                    _write(content, file)
                advance(0)  # The user can cancel here.
            advance(size)
            rounding, applied = tensors.survival(), placement.loras
            notes = [*_notes(base, changes, copy.stale), *_verdict(rounding, changes)]
            notes += conversion.notes() if conversion else []
            notes += meaning_notes(tensors.dora_distances, rounding["norm"], dora)
            return {
                **job.report("bake", [base.name, *applied], notes, placement.accounted),
                **tensors.survival(omission for lora in applied for omission in lora.left_out),
                "inputs": [base.name, *(lora.name for lora in loras)],
                "output": str(path),
                "bytes": size,
                "weights": weights,
                "layers": tensors.entries(),
            }

    values = sum(math.prod(change.shape) for change in changes.values())
    return run_job(work, dense.workload(values), run)


def _write(content: Path | bytes, file: BinaryIO) -> None:
    if isinstance(content, bytes):
        file.write(content)
    else:
        with content.open("rb") as original:
            shutil.copyfileobj(original, file)


def _notes(base: Weights, changes: dict[str, planning.Change], stale: list[str]) -> Iterator[Note]:
    old = {key: base.quantisation.shape_of(key) for key in changes if key in base.slots}
    if added := [key for key in changes if key not in old]:
        yield note("tensors_added", f"The result has new tensors: {first_few(added)}.", added)
    if resized := [key for key, shape in old.items() if shape != changes[key].shape]:
        text = f"These tensors have a new shape: {first_few(resized)}."
        if any(old[key][0] != changes[key].shape[0] for key in resized):
            text += " If the LoRA added tokens, use its tokenizer with the result."
        yield note("tensors_resized", text, resized)
    if stale:
        text = f"These files hold the old weights again, and are not copied: {first_few(stale)}."
        yield note("old_weights_not_copied", text)


def _verdict(rounding: Survival, changes: dict[str, planning.Change]) -> Iterator[Note]:
    """Noise that is large beside the LoRAs is no fault, if the format has as much anyway."""
    changed = [x for x in changes.values() if x.terms]
    # The noise also moves the measured strength at random. With more values, it moves less.
    uncertainty = 3 * rounding["noise"] / math.sqrt(sum(math.prod(x.shape) for x in changed))
    survived, noise = rounding["survived"], rounding["noise_over_format"]
    if survived + uncertainty < _LEAST_SURVIVED:
        yield warning("coarse_format", f"Only {survived:.0%} of the change survived the rounding.")
    elif noise > _TOO_MUCH_NOISE:
        text = f"The result has {noise:.1f} times the noise that its format should have."
        yield warning("coarse_format", text)
    elif noise > _NOTABLE_NOISE and any(
        isinstance(x.old_kind, Format) and x.kind == x.old_kind for x in changed
    ):
        text = "The checkpoint was quantised already, so its weights are now rounded twice."
        yield note("rounded_twice", text)
