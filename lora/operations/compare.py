"""How alike some LoRAs are, and what that says about merging them.

For two layers with the SVDs U₁·s₁·V₁ᵀ and U₂·s₂·V₂ᵀ, every figure follows from two small matrices:
U₁ᵀU₂ for the outputs, and V₁ᵀV₂ for the inputs. Their elementwise product has the similarity of
each component of the first layer to each component of the second.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.arguments import check_loras, dora_layers
from ..core.errors import LoraError
from ..core.limits import Floats
from ..core.notes import note
from ..core.reports import CompareReport, Likeness, LoraPair, Report, SharedComponent
from ..core.value import Lora
from ..families import common_form
from ..families.blocks import Blocks
from ..runtime.batching import Batch, batches, tabulate
from ..runtime.devices import Device
from ..runtime.job import Job, Progress, Run, run_job
from ..spectral.forms import crosses, load_factors, singular_values
from ..spectral.relations import advice, cosines, relation

# Two components are shared if their similarity is at least this. Random components of a small layer
# can reach that, so the similarity must also be many times what chance would give.
_SHARED = 0.3
_TIMES_CHANCE = 12
_MOST_LISTED = 20


class _Sums(NamedTuple):
    """What is added up over the layers, for a pair of LoRAs."""

    inner_product: Floats  # ⟨ΔW₁, ΔW₂⟩
    aligned_product: Floats  # the inner product of their factors, after the best rotation
    output_overlap: Floats  # the mean cos² of the principal angles between U₁ and U₂
    input_overlap: Floats  # the same for V₁ and V₂
    layers: np.ndarray  # 1 for each layer that both LoRAs change


def compare(
    loras: Sequence[Lora],
    *,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> CompareReport:
    """The cosine, the overlaps and the agreement of each pair of LoRAs, in all and by block.

    Returns the report. The keyword arguments are as for `resize`.
    """
    return compare_loras(loras, Run(device, backend, progress))


def compare_loras(loras: Sequence[Lora], run: Run) -> CompareReport:
    check_loras(loras)
    if len(loras) < 2:
        raise LoraError("comparing takes at least two LoRAs")
    table = tabulate(common_form(loras, fuse=True))
    blocks, notes = Blocks(table.names), []
    if any(map(dora_layers, loras)):
        text = "DoRAs are compared by their factors, without the magnitudes."
        notes.append(note("dora_factors_only", text))

    def work(job: Job) -> tuple[Report, _Comparison]:
        comparison = _Comparison(blocks, len(loras))
        for batch in batches(job, table):
            comparison.add_batch(job, batch)
            job.advance(len(batch.rows), len(table.names))
        return job.report("compare", table.loras, notes), comparison

    report, comparison = run_job(work, table.workload, run)
    whole = _likeness(comparison.sums.sum(0))
    pairs: list[LoraPair] = [
        {
            "inputs": [i, j],
            "relation": relation(whole["cosine"][i][j]),
            "shared_count": comparison.shared_count[i, j],
            "shared": comparison.shared[i, j],
        }
        for i, j in combinations(range(len(loras)), 2)
    ]
    layers = zip(table.names, table.shapes.tolist(), table.ranks.max(0).tolist(), strict=True)
    return {
        **report,
        **whole,
        "layers": [{"name": name, "shape": shape, "rank": rank} for name, shape, rank in layers],
        "blocks": [
            {"name": name, **_likeness(sums)}
            for name, sums in zip(blocks.names, comparison.sums, strict=True)
        ],
        "pairs": pairs,
        "advice": advice(report["inputs"], whole["cosine"], all(x.calibration for x in loras)),
    }


def matching_components(similarity: Tensor, least: Tensor) -> Tensor:
    """Marks the pairs of components that are each other's best match, and at least this similar."""
    size = similarity.abs()
    mutual = (size == size.amax(1, keepdim=True)) & (size == size.amax(2, keepdim=True))
    return mutual & (size >= least[:, None, None])


class _Comparison:
    """Collects the figures of each pair of inputs, batch by batch."""

    def __init__(self, blocks: Blocks, inputs: int) -> None:
        self.blocks = blocks
        self.sums = np.zeros((len(blocks.names), len(_Sums._fields), inputs, inputs))
        self.shared_count: Counter[tuple[int, int]] = Counter()
        self.shared: dict[tuple[int, int], list[SharedComponent]] = defaultdict(list)

    def add_batch(self, job: Job, batch: Batch) -> None:
        forms = [part.decompose() for part in load_factors(job, batch)]
        spectra = [singular_values(batch, form.s) for form in forms]
        ranks = [(s > 0).sum(1) for s in spectra]
        for i, s, rank in zip(batch.inputs, spectra, ranks, strict=True):  # Each input with itself.
            self._add(batch, i, i, _Sums((s * s).sum(1), 2 * s.sum(1), *[rank > 0] * 3))

        bases = [form.bases() for form in forms]
        chance = 1 / np.sqrt(batch.table.shapes[batch.rows].prod(1))
        least = forms[0].s.new_tensor(np.clip(_TIMES_CHANCE * chance, _SHARED, 0.95))
        for a, b in combinations(range(len(forms)), 2):
            pair = batch.inputs[a], batch.inputs[b]
            outputs, inputs = crosses(batch.backend, bases[a], bases[b])
            similarity = outputs * inputs
            roots = forms[a].s.sqrt()[:, :, None] * forms[b].s.sqrt()[:, None, :]
            sums = [x.sum((1, 2)) for x in (similarity * roots**2, outputs**2, inputs**2)]
            # For balanced factors X and Y, the best rotation reaches the nuclear norm of XᵀY.
            sums.append(batch.backend.svdvals((outputs + inputs) * roots).sum(1))
            inner, *squared_cosines, aligned = torch.stack(sums).cpu().numpy()
            angles = np.minimum(ranks[a], ranks[b])  # There are this many principal angles.
            of_outputs, of_inputs = np.minimum(squared_cosines / np.maximum(angles, 1), 1)
            self._add(batch, *pair, _Sums(inner, aligned, of_outputs, of_inputs, angles > 0))
            self._add_shared(batch.names, pair, similarity, least, (spectra[a], spectra[b]))

    def _add(self, batch: Batch, i: int, j: int, sums: _Sums) -> None:
        np.add.at(self.sums[:, :, i, j], self.blocks.index[batch.rows], np.stack(sums, 1))
        self.sums[:, :, j, i] = self.sums[:, :, i, j]

    def _add_shared(
        self,
        names: list[str],
        pair: tuple[int, int],
        similarity: Tensor,
        least: Tensor,
        spectra: tuple[Floats, Floats],
    ) -> None:
        """Counts the shared components in a batch, and keeps a list of the strongest so far."""
        matches = matching_components(similarity, least)
        (rows, i, j), values = matches.nonzero().T.cpu().numpy(), similarity[matches].cpu().numpy()
        first, second = spectra[0][rows, i], spectra[1][rows, j]
        self.shared_count[pair] += len(rows)
        self.shared[pair] += [
            {
                "layer": names[rows[k]],
                "components": [int(i[k]), int(j[k])],
                "similarity": float(np.clip(values[k], -1, 1)),
                "singular_values": [float(first[k]), float(second[k])],
            }
            for k in np.argsort(-np.abs(values) * first * second)[:_MOST_LISTED]
        ]
        self.shared[pair].sort(key=lambda c: -abs(c["similarity"]) * np.prod(c["singular_values"]))
        del self.shared[pair][_MOST_LISTED:]


def _likeness(matrices: Floats) -> Likeness:
    """The report's figures, from a matrix over the inputs for each field of `_Sums`."""
    sums = _Sums(*matrices)
    return {
        "cosine": cosines(sums.inner_product).tolist(),
        "input_overlap": (sums.input_overlap / np.maximum(sums.layers, 1)).tolist(),
        "output_overlap": (sums.output_overlap / np.maximum(sums.layers, 1)).tolist(),
        "agreement": cosines(sums.aligned_product).tolist(),
    }
