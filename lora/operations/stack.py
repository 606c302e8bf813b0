"""A stack of LoRAs: each row's strengths, its share of the total change, and the joined LoRA."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from ..core.errors import LoraError
from ..core.layers import Layer
from ..core.limits import Floats, Limits
from ..core.notes import Note, note, warning
from ..core.reports import InspectReport, notes_of
from ..core.value import Lora
from ..families import is_text_encoder, rows
from ..families.blocks import Blocks
from ..families.family import family_of
from ..runtime.batching import tabulate
from ..runtime.job import Run, run_job
from ..spectral.inner_products import inner_products
from .merge.merging import MergeOptions, merge_loras
from .reweight import Strengths, layer_weights, read_blocks, reweight

# A model may have a stream for audio and one for video. A layer belongs to the one it writes to.
_AUDIO_LAYER = re.compile(r"audio(?!_to_video)|v2a")
# Two copies of one LoRA give 2, and so do four unrelated LoRAs of equal strength.
_FAR_STRONGER = 1.9
_MOST_STRENGTH = 100  # as in ComfyUI's own loader


@dataclass(frozen=True)
class Row:
    """The settings of one LoRA in a stack."""

    strength: float = 1.0
    clip: float | None = None  # the strength on the text encoders; None is the same as `strength`
    blocks: str = ""  # block weights, as for `reweight`
    # The part of sampling in which it acts, from 0 at the first step to 1 after the last.
    start: float = 0.0
    end: float = 1.0
    fade: float = 0.0  # how long its strength rises after `start`, and falls before `end`
    audio: float = 1.0  # a further factor for the layers of an audio stream
    video: float = 1.0  # a further factor for all other layers of the model
    exempt: bool = False  # `balance` neither counts nor scales it.

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            valid = type(value) is type(field.default)
            if type(value) in (int, float):
                valid = not isinstance(field.default, str | bool) and abs(value) <= _MOST_STRENGTH
            if not valid:
                raise LoraError(f"its {field.name} cannot be {value!r:.40}")
        if not (0 <= self.start < self.end <= 1 and 0 <= self.fade <= 1):
            raise LoraError("its steps must have 0 ≤ start < end ≤ 1, and a fade from 0 to 1")

    @property
    def has_range(self) -> bool:
        return (self.start, self.end) != (0, 1)

    def level_at(self, position: float) -> float:
        """How much of the row acts at this point of sampling, from 0 to 1."""
        if position < self.start or (position >= self.end and self.end < 1):
            return 0.0
        # It does not fade at the very start or the very end of sampling.
        after_start = position - self.start if self.start > 0 else math.inf
        before_end = self.end - position if self.end < 1 else math.inf
        return min(1.0, after_start / self.fade, before_end / self.fade) if self.fade else 1.0

    def scaled(self, factor: float) -> "Row":
        clip = None if self.clip is None else self.clip * factor
        return replace(self, strength=self.strength * factor, clip=clip)

    def gains(self, lora: Lora) -> dict[str, float]:
        """The factor of each layer and each vector, by its name."""
        lora = replace(lora, carried={})  # ComfyUI sets a replaced weight in full at any strength.
        weights, streams = layer_weights(lora, read_blocks(lora, self.blocks)), self._streams(lora)
        return {
            name: (self._clip if is_text_encoder(name) else self.strength * streams[name]) * weight
            for name, weight in weights.items()
        }

    def apply(self, lora: Lora) -> Lora:
        """The LoRA with these `gains` as a part of it."""
        if self.audio != 1 or self.video != 1:
            lora = reweight(lora, blocks=self._streams(lora))
        return Strengths(self.strength, self._clip, self.blocks).apply_as_comfyui(lora)

    @property
    def _clip(self) -> float:
        return self.strength if self.clip is None else self.clip

    def _streams(self, lora: Lora) -> dict[str, float]:
        names = (name for name in (*lora.layers, *lora.vectors) if not is_text_encoder(name))
        return {name: self.audio if _AUDIO_LAYER.search(name) else self.video for name in names}


class Shares(NamedTuple):
    """How much each weighted LoRA of a stack changes the model."""

    blocks: list[str]
    energies: Floats  # (blocks, LoRAs): the squared norm of each LoRA's change in each block
    total: float  # the norm of the sum of all changes

    @classmethod
    def of(
        cls, inputs: Sequence[InspectReport], weights: Sequence[float], total: float
    ) -> "Shares":
        """From the analysis of each LoRA, and the norm of their weighted sum."""
        by_name = [{block["name"]: block["norm"] for block in x["blocks"]} for x in inputs]
        blocks = list(dict.fromkeys(name for own in by_name for name in own))
        norms = np.array([[own.get(name, 0.0) for own in by_name] for name in blocks])
        return cls(blocks, np.square(norms.reshape(len(blocks), len(inputs)) * weights), total)

    @property
    def strongest(self) -> float:
        return math.sqrt(self.energies.sum(0).max(initial=0))

    @property
    def total_over_strongest(self) -> float:
        return self.total / self.strongest if self.strongest else 1.0

    def warnings(self) -> list[Note]:
        text = (
            f"Together they are {self.total_over_strongest:.1f} times as strong as the strongest "
            "alone. If the image looks burnt, lower the strengths."
        )
        return [warning("far_stronger", text)] if self.total_over_strongest > _FAR_STRONGER else []


class InnerProducts(NamedTuple):
    """The unweighted inner products of a stack's LoRAs. Any `shares` follow from them at once."""

    names: list[str]  # of the layers, with fused ones split into their slices
    origins: list[dict[str, str]]  # for each LoRA, the name of its layer that each slice is from
    values: Floats  # (layers, LoRAs, LoRAs)

    @classmethod
    def of(cls, loras: Sequence[Lora], run: Run) -> "InnerProducts":
        """For LoRAs that have the same model's names."""
        families = [family_of(lora) for lora in loras]
        # A fused layer is split only where another LoRA has its slices.
        sliced = {
            family.slice(name).weight
            for lora, family in zip(loras, families, strict=True)
            for name in lora.layers
            if family.slice(name).weight != name
        }
        origins: list[dict[str, str]] = [{} for _ in loras]
        split = []
        for lora, family, origin in zip(loras, families, origins, strict=True):
            layers: dict[str, Layer] = {}
            for name, layer in lora.layers.items():
                parts = {name: layer}
                if family.slice(name).weight in sliced:
                    parts = rows.split(parts, family)
                # Where one LoRA has both a fused layer and its slices, each keeps its own name.
                parts = parts if parts.keys().isdisjoint(lora.layers) else {name: layer}
                layers |= parts
                origin |= dict.fromkeys(parts, name)
            split.append(replace(lora, layers=layers))
        if not split:
            return cls([], [], np.zeros((0, 0, 0)))
        table = tabulate(split)
        values = run_job(lambda job: inner_products(job, table), table.workload, run)
        return cls(table.names, origins, values)

    def shares(self, gains: Sequence[Mapping[str, float]]) -> Shares:
        """`gains` has, for each LoRA, the factor of each of its layers. A missing one is 0."""
        columns = [
            [own.get(origin.get(name, ""), 0.0) for name in self.names]
            for own, origin in zip(gains, self.origins, strict=True)
        ]
        weights = np.array(columns).reshape(len(gains), len(self.names)).T
        weighted = self.values * weights[:, :, None] * weights[:, None, :]
        blocks = Blocks(self.names)
        energies = blocks.sum(weighted.diagonal(0, 1, 2)).reshape(len(blocks.names), len(gains))
        return Shares(blocks.names, energies, math.sqrt(max(weighted.sum(), 0)))


def balance_factor(
    products: InnerProducts, settings: Sequence[Row], gains: Sequence[Mapping[str, float]]
) -> float:
    """The factor that makes the sum of the rows as strong as the strongest of them was. It is
    never above 1, and it ignores the rows that are exempt."""
    counted = [{} if row.exempt else own for row, own in zip(settings, gains, strict=True)]
    return 1 / max(products.shares(counted).total_over_strongest, 1)


def joined(loras: Sequence[Lora], settings: Sequence[Row], run: Run) -> Lora:
    """One LoRA that changes the model as the whole stack does."""
    weighted = [row.apply(lora) for lora, row in zip(loras, settings, strict=True)]
    lora, report = merge_loras(weighted, None, MergeOptions(), Limits(), run)
    if any(row.has_range for row in settings):
        text = "A file has no range of steps, so each row of the stack counts for all steps."
        lora = lora.with_notes(note("range_left_out", text))
    return lora.with_notes(*notes_of(report))
