"""Writing a checkpoint with LoRAs added to its weights."""

import functools
import math
import os
import shutil
from collections.abc import Iterator, Sequence
from numbers import Integral
from pathlib import Path
from typing import BinaryIO

import torch

from ...core.arguments import check_loras, check_path, weight_list
from ...core.errors import LoraError, in_file
from ...core.notes import Note, first_few, note, warning
from ...core.reports import BakeReport, Survival
from ...core.value import Lora
from ...files.checkpoints import Weights, rewriting
from ...files.checkpoints.rewriting import rewrite
from ...files.outputs import OutputPlan
from ...files.transaction import Transaction
from ...runtime.devices import Device
from ...runtime.dtypes import dtype_name
from ...runtime.job import Job, Progress, Run, run_job
from ...spectral import dense
from ...spectral.dora import check_meaning, meaning_notes
from . import planning
from .placing import Placement
from .tensors import NewTensors

_ENOUGH = 0.9  # of the LoRAs' strength


def bake(
    checkpoint: str | os.PathLike[str],
    loras: Sequence[Lora],
    path: str | os.PathLike[str],
    weights: Sequence[float] | None = None,
    *,
    dtype: torch.dtype | None = None,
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
        dtype: What the changed matrices are stored as. By default each keeps its own format.
        seed: Fixes the stochastic rounding.
        dora: "trainer" or "comfyui": whose meaning a DoRA has, where the two differ. By default it
            is the trainer's, with a warning.
        partial: Go on without the tensors that have no place. The report counts them.
        force: Replace existing files, though never the checkpoint.

    The other arguments are as for `resize`. Returns a report of how much of the LoRAs survived
    the rounding, and how much noise came with it.
    """
    check_path(checkpoint)
    check_loras(loras)
    check_path(path)
    if not isinstance(seed, Integral):
        raise LoraError(f"seed must be a whole number, not {seed!r}")
    weights = [1.0] * len(loras) if weights is None else weight_list(weights)
    if len(weights) != len(loras) or not all(map(math.isfinite, weights)):
        raise LoraError(f"each of the {len(loras)} LoRAs needs one finite weight, not {weights}")
    dtype_name(dtype or torch.float32)
    check_meaning(dora)
    base = Weights.open(checkpoint, "the checkpoint")
    if base.slots.keys() != base.quantisation.tensors.keys():
        raise LoraError("it is a torch file: convert it to safetensors first", file=base.name)
    placement = Placement(base, partial)
    for lora, weight in zip(loras, weights, strict=True):
        if weight:
            placement.add(lora, weight)
    changes = planning.changes(placement, dtype)

    layouts = [planning.outline(file, base, changes) for file in base.containers]
    with in_file(base.name):
        copy = rewriting.plan_copy(base, layouts, path)
    plan = OutputPlan(force, [file.source.path for file in base.containers])
    for target in (*copy.weights, *copy.beside):
        plan.add_file(target)
    rewriting.check_room(copy.weights[0], copy.size)
    size = sum(layout.size for layout in layouts)
    replaced = {*changes, *filter(None, (x.scale for x in changes.values()))}

    def work(job: Job) -> BakeReport:
        tensors = NewTensors(job, base, changes, int(seed), dora)
        advance = functools.partial(job.advance, total=size)
        with in_file(Path(path).name), Transaction(force) as transaction:
            for old, new, target in zip(base.containers, layouts, copy.weights, strict=True):
                with transaction.create(target) as file:
                    rewrite(file, old, new, replaced, tensors.make, advance)
            for target, content in copy.beside.items():
                with transaction.create(target) as file:
                    _write(content, file)
                advance(0)  # The user can cancel here.
            advance(size)
            rounding, applied = tensors.survival(), placement.loras
            notes = [*_notes(base, changes, copy.stale), *_warnings(rounding)]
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
    return run_job(work, dense.workload(values), Run(device, backend, progress))


def _write(content: Path | bytes, file: BinaryIO) -> None:
    if isinstance(content, bytes):
        file.write(content)
    else:
        with content.open("rb") as original:
            shutil.copyfileobj(original, file)


def _notes(base: Weights, changes: dict[str, planning.Change], stale: list[str]) -> Iterator[Note]:
    old = {key: base.slots[key] for key in changes if key in base.slots}
    kinds = [(slot.kind, changes[key].kind) for key, slot in old.items()]
    if widened := [kind for kind, new in kinds if isinstance(new, str) and new != kind]:
        yield note(
            "format_widened",
            f"{len(widened)} tensors in {', '.join(sorted(set(map(str, widened))))} are written as "
            f"{planning.FOR_K_QUANTS}, which is larger: the gguf package can only read K-quants.",
        )
    if added := [key for key in changes if key not in old]:
        yield note("tensors_added", f"The result has new tensors: {first_few(added)}.", added)
    if resized := [key for key, slot in old.items() if slot.shape != changes[key].shape]:
        text = f"These tensors have a new shape: {first_few(resized)}."
        if any(old[key].shape[0] != changes[key].shape[0] for key in resized):
            text += " If the LoRA added tokens, use its tokenizer with the result."
        yield note("tensors_resized", text, resized)
    if stale:
        text = f"These files hold the old weights again, and are not copied: {first_few(stale)}."
        yield note("old_weights_not_copied", text)


def _warnings(rounding: Survival) -> Iterator[Note]:
    if rounding["survived"] < _ENOUGH or rounding["noise"] > 1:
        yield warning(
            "coarse_format",
            f"The format is coarse for this change: {rounding['survived']:.0%} of it survived, "
            f"with noise of {rounding['noise']:.2g} times its size. A wider dtype would keep it "
            "better.",
        )
