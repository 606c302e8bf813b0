"""How alike some LoRAs are, and what that says about merging them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from ..core.arguments import check_loras, dora_layers
from ..core.errors import LoraError
from ..core.limits import Floats
from ..core.notes import note
from ..core.reports import CompareReport, Likeness, Pair, Report, SharedComponent, with_notes
from ..core.value import Lora
from ..families import common_form
from ..families.blocks import Blocks
from ..runtime.batching import Batch, batches
from ..runtime.devices import Device
from ..runtime.job import Job, Progress, Run, run_job
from ..runtime.table import tabulate
from ..spectral.forms import crosses, load, singular_values
from ..spectral.relations import advice, cosines, relation

# The least |(u·u′)(v·v′)| of a shared component; in a narrow layer, this many times chance.
_SHARED = 0.3
_OVER_CHANCE = 12
_LISTED = 20

# What is added up over layers, for each pair of inputs.
_INNER, _OUTPUT, _INPUT, _TRACE, _BOTH = _MEASURES = range(5)


def compare(
    loras: Sequence[Lora],
    *,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> CompareReport:
    """Cosine, subspace overlap and agreement of every pair, for the files and by block.

    Returns the report. The keyword arguments are as for `resize`.
    """
    return compare_loras(loras, Run(device, backend, progress))


def compare_loras(loras: Sequence[Lora], run: Run) -> CompareReport:
    check_loras(loras)
    if len(loras) < 2:
        raise LoraError("comparing takes at least two LoRAs")
    table = tabulate(common_form(loras, fuse=True))
    blocks = Blocks(table.names)

    def work(job: Job) -> tuple[Report, _Findings]:
        found = _Findings(blocks, np.zeros((len(blocks.names), len(_MEASURES), *[len(loras)] * 2)))
        for batch in batches(job, table):
            found.measure(job, batch)
            job.advance(len(batch.rows), len(table.names))
        return job.report("compare", table.loras), found

    report, found = run_job(work, table.workload, run)
    whole = _likeness(found.sums.sum(0))
    pairs: list[Pair] = [
        {
            "inputs": [i, j],
            "relation": relation(whole["cosine"][i][j]),
            "shared_count": found.counts[i, j],
            "shared": found.shared[i, j],
        }
        for i, j in combinations(range(len(loras)), 2)
    ]
    if any(map(dora_layers, loras)):
        text = "DoRAs are compared by their factors, without the magnitudes."
        report = with_notes(report, [note("dora_factors_only", text)])
    layers = zip(table.names, table.shapes.tolist(), table.ranks.max(0).tolist(), strict=True)
    return {
        **report,
        **whole,
        "layers": [{"name": name, "shape": shape, "rank": rank} for name, shape, rank in layers],
        "blocks": [
            {"name": name, **_likeness(sums)}
            for name, sums in zip(blocks.names, found.sums, strict=True)
        ],
        "pairs": pairs,
        "advice": advice(report["inputs"], whole["cosine"], all(x.calibration for x in loras)),
    }


def matching_components(similarity: Tensor, least: Tensor) -> Tensor:
    """Where a component and one of the other LoRA are each other's best match, and a good one."""
    size = similarity.abs()
    mutual = (size == size.amax(1, keepdim=True)) & (size == size.amax(2, keepdim=True))
    return mutual & (size >= least[:, None, None])


@dataclass
class _Findings:
    """What the batches so far have shown."""

    blocks: Blocks
    sums: Floats  # (blocks, measures, inputs, inputs)
    # By pair of inputs: how many components they share, and the strongest of those.
    counts: dict[tuple[int, int], int] = field(default_factory=lambda: defaultdict(int))
    shared: dict[tuple[int, int], list[SharedComponent]] = field(
        default_factory=lambda: defaultdict(list)
    )

    def measure(self, job: Job, batch: Batch) -> None:
        backend = batch.backend
        forms = [part.decompose() for part in load(job, batch)]
        spectra = [singular_values(batch, form.s) for form in forms]
        ranks = [(s > 0).sum(1) for s in spectra]
        for i, s, rank in zip(batch.inputs, spectra, ranks, strict=True):
            self._add(batch, i, i, [(s * s).sum(1), rank > 0, rank > 0, 2 * s.sum(1), rank > 0])

        bases = [form.bases() for form in forms]
        chance = _OVER_CHANCE / np.sqrt(batch.table.shapes[batch.rows].prod(1))
        least = torch.tensor(np.clip(chance, _SHARED, 0.95), dtype=torch.float32, device=job.device)
        for a, b in combinations(range(len(forms)), 2):
            outputs, inputs = crosses(backend, bases[a], bases[b])
            similarity = outputs * inputs
            roots = forms[a].s.sqrt()[:, :, None] * forms[b].s.sqrt()[:, None, :]
            sums = [x.sum((1, 2)) for x in (similarity * roots**2, outputs**2, inputs**2)]
            sums.append(backend.svdvals((outputs + inputs) * roots).sum(1))
            inner, output, input_, trace = torch.stack(sums).cpu().numpy()
            angles = np.minimum(ranks[a], ranks[b])
            overlaps = [np.minimum(x / np.maximum(angles, 1), 1) for x in (output, input_)]
            pair = batch.inputs[a], batch.inputs[b]
            self._add(batch, *pair, [inner, *overlaps, trace, angles > 0])
            self._keep_shared(batch, pair, similarity, least, spectra[a], spectra[b])

    def _add(self, batch: Batch, i: int, j: int, measures: list[np.ndarray]) -> None:
        np.add.at(self.sums[:, :, i, j], self.blocks.index[batch.rows], np.stack(measures, 1))
        self.sums[:, :, j, i] = self.sums[:, :, i, j]

    def _keep_shared(
        self,
        batch: Batch,
        pair: tuple[int, int],
        similarity: Tensor,
        least: Tensor,
        first: Floats,
        second: Floats,
    ) -> None:
        matches = matching_components(similarity, least)
        (rows, i, j), values = matches.nonzero().T.cpu().numpy(), similarity[matches].cpu().numpy()
        self.counts[pair] += len(rows)
        strengths = np.abs(values) * first[rows, i] * second[rows, j]
        self.shared[pair] += [
            {
                "layer": batch.names[rows[k]],
                "components": [int(i[k]), int(j[k])],
                "similarity": float(np.clip(values[k], -1, 1)),
                "singular_values": [float(first[rows[k], i[k]]), float(second[rows[k], j[k]])],
            }
            for k in np.argsort(-strengths)[:_LISTED]
        ]
        self.shared[pair].sort(key=lambda c: -abs(c["similarity"]) * np.prod(c["singular_values"]))
        del self.shared[pair][_LISTED:]


def _likeness(sums: Floats) -> Likeness:
    both = np.maximum(sums[_BOTH], 1)
    return {
        "cosine": cosines(sums[_INNER]).tolist(),
        "input_overlap": (sums[_INPUT] / both).tolist(),
        "output_overlap": (sums[_OUTPUT] / both).tolist(),
        "agreement": cosines(sums[_TRACE]).tolist(),
    }
