"""The reports on many files. A `file` in a folder is named by its path from that folder on."""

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
    loads: bool | None  # whether ComfyUI takes all its keys; None for an unknown model
    norm: float
    suggestion: SizePoint | None  # the smallest file within 5% error, if that saves anything


class ScanReport(Report):
    files: list[ScannedFile]
    failed: list[Failure]
    duplicates: list[list[str]]  # each has a cosine from 0.95 with another of its group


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
