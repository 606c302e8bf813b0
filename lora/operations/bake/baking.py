"""Writing a checkpoint with LoRAs added to its weights."""

import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path

import torch

from ...core.arguments import check_loras, check_path, weight_list
from ...core.errors import LoraError, in_file
from ...core.notes import Note, note, warning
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
from ...spectral.dora import division_notes
from . import planning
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
    force: bool = False,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> BakeReport:
    """Write base + Σ weight · ΔW, one tensor at a time. All else is copied byte for byte.

    Args:
        checkpoint: A safetensors or GGUF file, a folder, or an index of shards.
        loras: The LoRAs to add. Each of their layers must have a weight in the checkpoint.
        path: The new file, or a folder for shards. It appears whole or not at all.
        weights: One for each LoRA, 1 by default.
        dtype: What the changed matrices are stored as. By default each keeps its own format.
        seed: Fixes the stochastic rounding.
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
    base = Weights.open(checkpoint, "the checkpoint")
    if base.slots.keys() != base.quantisation.tensors.keys():
        raise LoraError("it is a torch file: convert it to safetensors first", file=base.name)
    used = [(lora, weight) for lora, weight in zip(loras, weights, strict=True) if weight]
    changes = planning.changes(base, used, dtype)

    outlines = {x.source.path: planning.outline(x, base, changes) for x in base.containers}
    paths = rewriting.new_paths(base.containers, path)
    beside = rewriting.companions(outlines) if paths != [Path(path)] else {}
    plan, size = OutputPlan(force, outlines), sum(x.size for x in outlines.values())
    for target in (*paths, *(Path(path, name) for name in beside)):
        plan.add_file(target)
    rewriting.check_room(paths[0], size)
    replaced = {*changes, *filter(None, (x.scale for x in changes.values()))}

    def work(job: Job) -> BakeReport:
        tensors = NewTensors(job, base, changes, int(seed))
        with in_file(Path(path).name), Transaction(force) as transaction:
            for old, new, target in zip(base.containers, outlines.values(), paths, strict=True):
                with transaction.create(target) as file:
                    rewrite(
                        file, old, new, replaced, tensors.make, partial(job.advance, total=size)
                    )
            for name, text in beside.items():
                with transaction.create(Path(path, name)) as file:
                    file.write(text)
            job.advance(size, size)
        whole = tensors.survival()
        job.notes += _warnings(whole, [lora for lora, _ in used])
        notes = [*_notes(base, changes), *division_notes(tensors.dora_distances, whole["norm"])]
        return {
            **job.report("bake", [base.name, *loras], notes),
            **whole,
            "output": str(path),
            "bytes": size,
            "weights": weights,
            "layers": tensors.entries(),
        }

    values = sum(math.prod(base.slots[key].shape) for key in changes)
    return run_job(work, dense.workload(values), Run(device, backend, progress))


def _notes(base: Weights, changes: dict[str, planning.Change]) -> Iterator[Note]:
    kinds = [(base.slots[key].kind, change.kind) for key, change in changes.items()]
    if widened := [old for old, new in kinds if isinstance(new, str) and new != old]:
        yield note(
            "format_widened",
            f"{len(widened)} tensors in {', '.join(sorted(set(map(str, widened))))} are written as "
            f"{planning.FOR_K_QUANTS}, which is larger: the gguf package can only read K-quants.",
        )


def _warnings(whole: Survival, loras: Sequence[Lora]) -> Iterator[Note]:
    for lora in loras:
        if lora.carried:
            some = f"{len(lora.carried)} tensors, such as {min(lora.carried)},"
            text = f"{lora.name}: {some} are no change to a weight, and are left out."
            yield warning("carried_left_out", text, lora.carried)
    if whole["survived"] < _ENOUGH or whole["noise"] > 1:
        yield warning(
            "coarse_format",
            f"The format is coarse for this change: {whole['survived']:.0%} of it survived, with "
            f"noise of {whole['noise']:.2g} times its size. A wider dtype would keep it better.",
        )
