"""The reports that the features return: plain JSON values, the same that `--json` prints.

An error is a relative Frobenius error; for several layers, √(Σ‖lost‖² / Σ‖ΔW‖²). An `effect_error`
is the same under a calibration's metric: the estimated change in the model's output, over the
LoRA's whole effect.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar, cast

from ... import __version__
from .accounting import check_accounted, omission_warnings
from .notes import FrontEnd, Level, Note, with_remedy
from .value import Lora

Json = Mapping[str, Any]  # any report, or a part of one
AnyReport = TypeVar("AnyReport", bound=Json)


class Message(TypedDict):
    """A `Note`, as JSON."""

    code: str
    level: Level
    text: str
    layers: list[str]


class Report(TypedDict):
    version: str  # of the release that made it, and so of its format: later ones only add fields
    command: str  # the name of the function or verb
    inputs: list[str]  # names without folders
    backend: str  # "triton", "torch", or "triton+torch" when some layers were too wide for Triton
    device: str
    messages: list[Message]
    notes: list[str]  # the texts of the messages of this level
    warnings: list[str]
    left_out: list[str]  # the names of the tensors that a partial job went on without


def build_report(
    command: str,
    inputs: Sequence[Lora | str],
    notes: Iterable[Note] = (),
    *,
    accounted: Collection[str] | None = None,
    backend: str = "torch",
    device: str = "cpu",
) -> Report:
    """The fields that every report has. All reports start here, so none loses an input's notes.

    An input is a LoRA, or the name of another kind of file. `notes` are those of the job itself.
    A job that makes a result gives `accounted`, the names of all that it applied or carried over.
    """
    loras = [x for x in inputs if isinstance(x, Lora)]
    if accounted is not None:
        check_accounted(loras, accounted)
    omissions = [omission for lora in loras for omission in lora.left_out if omission.name]
    inherited = [
        note._replace(text=f"{lora.name}: {note.text}") if len(inputs) > 1 else note
        for lora in loras
        for note in lora.messages
    ]
    report: Report = {
        "version": __version__,
        "command": command,
        "inputs": [x.name if isinstance(x, Lora) else x for x in inputs],
        "backend": backend,
        "device": device,
        "messages": [],
        "notes": [],
        "warnings": [],
        "left_out": list(dict.fromkeys(x.name for x in omissions)),
    }
    return with_notes(report, [*inherited, *notes, *omission_warnings(omissions)])


def with_notes(report: AnyReport, notes: Iterable[Note]) -> AnyReport:
    """A copy of the report that also has these notes. A note that it already has is skipped."""
    every = dict.fromkeys([*notes_of(report), *notes])
    fields = {
        "messages": [x._asdict() | {"layers": list(x.layers)} for x in every],
        "notes": [x.text for x in every if x.level == "note"],
        "warnings": [x.text for x in every if x.level == "warning"],
    }
    return cast(AnyReport, {**report, **fields})


def notes_of(report: Json) -> list[Note]:
    messages = report.get("messages", ())
    return [Note(x["code"], x["level"], x["text"], tuple(x["layers"])) for x in messages]


def worded(report: Json, level: Level, front_end: FrontEnd) -> list[str]:
    """The report's notes or warnings, each followed by this front end's remedy."""
    return [with_remedy(x.text, x.code, front_end) for x in notes_of(report) if x.level == level]


class Effect(TypedDict, total=False):
    """Only in the reports on a calibrated LoRA."""

    effect_share: float  # of the whole LoRA's squared effect


class EffectError(TypedDict, total=False):
    """Only in the reports on a calibrated LoRA."""

    effect_error: float


class LayerEntry(TypedDict):
    name: str
    shape: list[int]  # [out, in]
    rank: int


class Summary(TypedDict):
    """Figures of one layer. For several layers, they are the norm of all and the mean ranks."""

    norm: float
    stable_rank: float  # Σs² / s₀²
    effective_rank: float  # exp of the entropy of s / Σs
    rank_90: float  # the fewest components that hold 90% of Σs²
    rank_95: float
    rank_99: float


class Channel(TypedDict):
    side: str  # "input" or "output"
    index: int
    gain: float  # how many times stronger than the layer's median channel


class InspectedLayer(LayerEntry, Summary, Effect):
    block: str
    kind: str  # its place in the block
    singular_values: list[float]  # descending, scale included
    dominant_channels: list[Channel]


class InspectedBlock(Summary, Effect):
    name: str
    layer_count: int
    rank: int  # the highest
    share: float  # of the file's Σs²


class SizePoint(EffectError):
    bytes: int  # an estimate that is never below the file's true size
    error: float


class RankPoint(SizePoint):
    rank: int


class InspectReport(Report, Summary):
    dtype: str
    rank: int  # the highest
    bytes: int
    layers: list[InspectedLayer]
    blocks: list[InspectedBlock]
    # Resizing with `size_mb = bytes / 1e6`, or with `rank`, gives the error of that point.
    size_curve: list[SizePoint]
    rank_curve: list[RankPoint]
    # The smallest file within 5% (effect) error, if that saves anything.
    suggestion: SizePoint | None
    hash: str  # by which a recipe names this LoRA
    recipe: list[Json]  # the steps that made it


class ResizedLayer(LayerEntry, EffectError):
    """`rank` is 0 for a layer that was dropped."""

    norm: float  # before truncation
    error: float


class ResizedBlock(EffectError):
    name: str
    norm: float
    error: float


class ResizeReport(Report, EffectError):
    """From resize and dora_to_lora. With a `dtype`, its error includes the rounding."""

    error: float
    layers: list[ResizedLayer]
    blocks: list[ResizedBlock]
    dropped: list[str]
    bytes: int | None  # This and `uniform` are None except under `size_mb` and `max_error`.
    # What one rank for all layers would give under the same limit.
    uniform: RankPoint | None


class ExtractReport(ResizeReport):
    """Its errors are against the difference of the two checkpoints as they are stored."""

    noise: float  # an estimate of the share of that difference that is their rounding


class MergeReport(ResizeReport):
    """`error` is what the limit cost, compared with the method's result without a limit."""

    method: str
    weights: list[float]
    distance: float | None  # For procrustes, how far that result is from the exact mean.


class Agreement(TypedDict):
    """The cosine between two LoRAs' balanced factors. None where only one has a change."""

    agreement_before: float | None
    agreement_after: float | None


class AlignedLayer(LayerEntry, Agreement):
    error: float


class AlignedBlock(Agreement):
    name: str


class AlignReport(Report, Agreement):
    error: float
    layers: list[AlignedLayer]
    blocks: list[AlignedBlock]


class SavedLayer(LayerEntry):
    error: float


class SaveReport(Report):
    """Its errors are those of the rounding to `dtype` alone."""

    output: str  # the file, or the PEFT folder
    bytes: int  # of the weights file
    dtype: str
    dialect: str
    error: float
    layers: list[SavedLayer]


class Verdict(TypedDict):
    """What one loader does with one file."""

    loads: bool | None  # completely and at the right strength; None if we cannot know
    ignored: list[str]  # the keys that have no effect
    problems: list[str]


class CheckedLoader(Verdict):
    mend: str | None  # the command that writes a file which does load, if there is one
    version: str  # of the loader
    relevant: bool  # whether it was asked for, or people would use it for this model
    required: bool  # whether the check fails if this loader does not load the file


class CheckReport(Report):
    family: str | None
    families: list[str]  # all that its names and shapes fit
    loaders: dict[str, CheckedLoader]


class Likeness(TypedDict):
    """Matrices over the inputs."""

    cosine: list[list[float]]  # of the deltas
    input_overlap: list[list[float]]  # mean cos² of the principal angles, over shared layers
    output_overlap: list[list[float]]
    agreement: list[list[float]]  # after the best alignment


class ComparedBlock(Likeness):
    name: str


class SharedComponent(TypedDict):
    layer: str
    components: list[int]  # its place in each of the two spectra, from 0
    similarity: float  # (u·u′)(v·v′): 1 for the same change, −1 for its opposite
    singular_values: list[float]


class LoraPair(TypedDict):
    inputs: list[int]
    relation: str  # "near copies", "one concept", "opposed" or "unrelated"
    shared_count: int
    shared: list[SharedComponent]  # the strongest


class CompareReport(Report, Likeness):
    layers: list[LayerEntry]  # of all inputs together, at the highest rank
    blocks: list[ComparedBlock]
    pairs: list[LoraPair]
    advice: list[str]


class Survival(TypedDict):
    """What a bake's rounding made of a change. The middle three are shares of `norm`."""

    norm: float
    error: float  # the distance from the exact sum of base and change
    survived: float  # the strength at which the change is in the result: 1 is all of it
    noise: float  # the rest of the error, which is orthogonal to the change
    noise_over_format: float  # that noise over what one rounding to this format gives to any weight


class BakedTensor(Survival):
    name: str  # its key in the checkpoint
    dtype: str


class BakeReport(Report, Survival):
    output: str
    bytes: int
    weights: list[float]
    layers: list[BakedTensor]


class CalibratedBlock(TypedDict):
    name: str
    effect_share: float


class CalibrateReport(Report):
    calls: int  # how often the run called the model
    probes: int  # how many more calls we made, with parts of the LoRA switched off
    runs: int  # how many the LoRA's calibration now holds
    blocks: list[CalibratedBlock]  # of this run
    unseen: list[str]  # the layers that this run did not see, which are resized by their weights


class RefitReport(Report):
    """A prediction error is measured on sampler steps that the training did not use.

    It is 0 for the predictions of the full LoRAs, and 1 for those of the model without a LoRA.
    """

    steps: int
    improved: bool  # If False, the result is the LoRA that was given.
    prediction_error_before: float
    prediction_error: float


class MeasureReport(Report):
    picture_error: float  # 0 for the reference's images, and 1 for those made without a LoRA
    picture_errors: list[float]  # the same for each image
