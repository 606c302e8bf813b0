"""The forms of file that a family's pipeline takes, from the `diffusers` field of its data file."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ....core.layers import Kronecker
from ....core.spelling import B_A, UP_DOWN
from ....families.family import Family
from ....families.rules import expand
from ..listing import Listing

PAIRS = {"lora_B": B_A, "lora_up": UP_DOWN}
_BY_NAME = ("only", "alpha_only", "complete", "wrong")  # these fields have rules with braces


@dataclass(frozen=True)
class Form:
    """One way to spell a file, and what the pipeline makes of it."""

    prefix: str
    own: bool = False  # whether it is diffusers' own, which needs no converting
    pairs: Sequence[str] = ("lora_B",)  # the endings that it takes, of `PAIRS`
    paths: Sequence[str] = ("native",)  # the kinds of path that it takes
    encoders: bool = False  # whether it loads a text encoder's layers too
    # Or "applied", "required", "unknown", or "commonest" if attention gets the file's commonest.
    alpha: str = "refused"
    alpha_only: tuple[str, ...] = ("",)  # the starts of the names that may have an alpha
    trigger: str = ""  # text that some key must have, or the file is not converted
    only: tuple[str, ...] = ("",)  # the starts of the names that it converts
    others: str = "refused"  # or "ignored" or "unknown": what becomes of the rest
    norms: str = "refused"  # or "ignored": what becomes of changes to norms
    biases: bool = False  # whether it takes `diff_b` beside a layer
    complete: tuple[str, ...] = ()  # the layers that every block must have
    wrong: tuple[str, ...] = ()  # the starts of the names that it converts wrongly

    @property
    def ups(self) -> list[str]:
        """The endings of the up factors that it takes."""
        return [PAIRS[name].up for name in self.pairs]


@dataclass(frozen=True)
class Pipeline:
    """In a data file, `prefix`, `encoders` and `alpha` beside these are those of its own form."""

    family: Family
    own: Form
    reads: Sequence[Form]  # the forms that it converts
    replaces: Sequence[str] = ()  # the norms whose whole weight a file may hold
    untested: Sequence[str] = ()  # prefixes that it converts by rules that we have not followed
    mixes: bool = False  # whether it takes some mixtures of ComfyUI's two prefixes

    @property
    def converts_own_prefix(self) -> bool:
        """Whether it looks for alphas or kohya's endings, and then converts whatever the prefix."""
        return self.own.alpha != "refused"


@cache
def pipeline_of(family: Family | None) -> Pipeline | None:
    """How diffusers loads this family's LoRAs; None where that is not known."""
    if family is None or not (fields := dict(family.fields.get("diffusers") or {})):
        return None
    own = {name: fields.pop(name) for name in ("prefix", "encoders", "alpha") if name in fields}
    reads = list(map(_form, fields.pop("reads", ())))
    return Pipeline(family, Form(own=True, paths=("diffusers",), **own), reads, **fields)


def form_of(listing: Listing, pipeline: Pipeline) -> Form | None:
    """The form as which the pipeline reads the file; None if that is not known."""
    denoiser, keys, own = listing.denoiser, listing.manifest.shapes, pipeline.own
    if listing.keys.control or any(isinstance(x.layer, Kronecker) for x in listing.modules):
        return None
    for form in pipeline.reads:
        ups = form.ups
        ours = [x for x in denoiser if x.prefix == form.prefix and x.ending("up") in ups]
        # A form with no prefix is known by its alphas.
        marked = form.prefix or any("alpha" in x.roles for x in ours)
        if ours and marked and any(form.trigger in key for key in keys):
            return form
    starts = tuple(filter(None, pipeline.untested))
    if any(x.prefix in pipeline.untested or x.stem.startswith(starts) for x in denoiser):
        return None
    plain = all(x.ending("up") in ("", B_A.up) for x in denoiser if x.prefix == own.prefix)
    if pipeline.converts_own_prefix and not plain:
        return None
    if own.alpha == "unknown" and any("alpha" in x.roles for x in listing.modules):
        return None
    return own if denoiser or not listing.modules else None


def _form(fields: dict[str, Any]) -> Form:
    expanded: dict[str, Any] = {name: expand(fields[name]) for name in _BY_NAME if name in fields}
    return Form(**fields | expanded)
