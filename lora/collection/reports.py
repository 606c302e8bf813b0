"""The reports on many files. A `file` in a folder is named by its path from that folder."""

from typing import TypedDict

from ..core.reports import Report, SizePoint


class Failure(TypedDict):
    file: str
    message: str


class ScannedFile(TypedDict):
    file: str
    family: str | None  # None if its layers do not tell
    bytes: int
    rank: int  # the highest
    dtype: str
    triggers: list[str]
    sha256: str  # of the weights file
    loads: bool | None  # whether ComfyUI loads all its keys; None for an unknown model
    norm: float
    suggestion: SizePoint | None  # the smallest file within 5% error, if that saves anything
    earlier_error: float  # a bound on what it lost when it was resized, as its recipe says
    # For a file in a group of `duplicates`, both are relative to the first file of that group.
    cosine: float | None
    strength: float | None


class Copies(TypedDict):
    """Files that change a model alike, in every tensor, except for rounding."""

    files: list[str]
    keep: str  # one of them


class ScanReport(Report):
    files: list[ScannedFile]
    failed: list[Failure]
    copies: list[Copies]
    duplicates: list[list[str]]  # relatives: every pair in a group has a cosine of 0.95 or more


class Match(TypedDict):
    file: str
    cosine: float
    strength: float  # its norm over the query's


class SimilarReport(Report):
    matches: list[Match]  # the nearest first
    failed: list[Failure]


class Figures(TypedDict):
    norm: float
    effective_rank: float
    change: float  # the norm of the difference from the step before; the first is from nothing


class StepBlock(Figures):
    name: str


class Step(Figures):
    file: str
    step: int | None  # as its metadata states it
    cosine_to_last: float
    blocks: list[StepBlock]


class HistoryReport(Report):
    steps: list[Step]  # in training order
    ordered_by: str  # "step", "epoch" or "name"
    settled: str | None  # the file from which on the weights hardly moved
