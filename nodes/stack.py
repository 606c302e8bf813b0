"""The node that stacks LoRAs beside a model's weights, so that a change needs no patching."""

import json
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

from ..lora.core.errors import LoraError, in_file
from ..lora.core.notes import Note, first_few, warning
from ..lora.core.reports import build_report
from ..lora.core.value import Lora
from ..lora.files.metadata import trigger_words
from ..lora.operations.stack import InnerProducts, Row, balance_factor, joined
from ..lora.presentation.panels.stack import RowStatus, stacked
from .host.folders import names_in, path_of, stamp
from .host.held_factors import HeldFactors
from .host.models import describe
from .host.patching import Fitted, check_fits_at_all, fit
from .host.stacking import StackedLora, patched_layers, stack_on
from .host.work import host_run
from .load import load_listed
from .schema import LORA, Deferred, Result, field, result
from .several import SeveralLoras, stack_entries

_BRANCH, _PATCH = "beside the weights", "patch the weights"


class _Entry(NamedTuple):
    """A row that is switched on."""

    place: int | None  # in the node's `rows`; None for a LoRA that has no row there
    source: str | Lora  # a file's name, or the LoRA at a socket
    row: Row


class Stack(SeveralLoras):
    """Applies any number of LoRAs beside the model's weights. Change a file or a strength, and
    sampling starts at once."""

    title = "LoRA Stack"
    required = {
        "model": field("MODEL", "The diffusion model. Put other LoRA loaders before this node."),
        "rows": field(
            "STRING",
            'The rows, as JSON: [{"file": "a.safetensors", "strength": 0.8}]',
            default="[]",
        ),
        "balance": field(
            "BOOLEAN",
            "Scale the rows down so that together they are no stronger than the strongest.",
            default=False,
        ),
    }
    optional = {
        "clip": field("CLIP", "The text encoders, if the LoRAs should change them too."),
        **SeveralLoras.optional,
        "mode": field(
            [_BRANCH, _PATCH],
            "Patching takes seconds after each change, and then each step is a little faster.",
        ),
        "partial": field(
            "BOOLEAN", "Go on if the model lacks some of a LoRA's layers.", default=False
        ),
    }
    outputs = {
        "model": ("MODEL", "The model with the LoRAs."),
        "clip": ("CLIP", "The text encoders with the LoRAs, if any were connected."),
        "lora": (LORA, "All rows joined into one LoRA, for Save or Analyse."),
        "trigger_words": ("STRING", "The trigger words of all rows, between commas."),
    }

    def __init__(self) -> None:
        # ComfyUI keeps this object between runs, so a new strength reads and measures nothing.
        self._cache, self._held = _Cache(), HeldFactors()

    @classmethod
    def IS_CHANGED(cls, rows: str | None = None, **inputs: Any) -> object:
        stamps = []
        with suppress(LoraError):  # The run itself will report it.
            files = (x.source for x in _listed_rows(rows or "[]", {}) if isinstance(x.source, str))
            stamps = [stamp(path_of("loras", name)) for name in files]
        return str((stamps, super().IS_CHANGED(**inputs)))

    def run(
        self,
        model: Any,
        rows: str,
        balance: bool,
        clip: Any = None,
        lora_stack: Any = None,
        mode: str = _BRANCH,
        partial: bool = False,
        **sockets: Any,
    ) -> Result:
        entries = _listed_rows(rows, self.connected(sockets))
        for name, strength, on_clip in stack_entries(lora_stack):
            entries.append(_Entry(None, _listed_name(name), Row(strength, on_clip)))
        cache, has_clip = self._cache, clip is not None
        fits = [_fitted(cache, model, clip, entry.source) for entry in entries]
        missing = [(x, x.lacking(has_clip=has_clip)) for x in fits]
        notes = [x for pair in missing for x in _missing_layers(*pair, has_clip, partial)]
        notes += [x for each, names in missing for x in each.carried_warnings(names)]

        def measure() -> InnerProducts:
            with host_run() as run:
                return InnerProducts.of([x.applied for x in fits], run)

        products = cache.get(tuple(x.applied for x in fits), measure)
        cache.forget_unused()
        settings = [entry.row for entry in entries]
        gains = [row.gains(x.whole) for x, row in zip(fits, settings, strict=True)]
        factor = balance_factor(products, settings, gains) if balance else 1.0
        if factor != 1:
            settings = [row if row.exempt else row.scaled(factor) for row in settings]
            gains = [row.gains(x.whole) for x, row in zip(fits, settings, strict=True)]
        loras = list(map(StackedLora, fits, settings, gains))
        model, clip = stack_on(model, clip, loras, self._held, branch=mode == _BRANCH)

        shares, in_weights = products.shares(gains), patched_layers(model, loras)
        report = build_report("stack", [x.whole for x in fits], [*notes, *shares.warnings()])
        statuses = [
            RowStatus.of(
                entry.place, x.whole, x.applied, patched if mode == _BRANCH else 0, has_clip
            )
            for entry, x, patched in zip(entries, fits, in_weights, strict=True)
        ]
        acting = [x.fitted.whole for x in loras if x.row.strength > 0]
        words = dict.fromkeys(word for lora in acting for word in trigger_words(lora.metadata))
        panel = stacked(report, statuses, shares, factor)
        return result(panel, model, clip, _joined_later(fits, settings), ", ".join(words))


class _Cache:
    """Results by their keys. Each run keeps only those that it has used."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        self._used: set[Hashable] = set()

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._results:
            self._results[key] = make()
        self._used.add(key)
        return self._results[key]

    def forget_unused(self) -> None:
        self._results, self._used = {key: self._results[key] for key in self._used}, set()


def _fitted(cache: _Cache, model: Any, clip: Any, source: str | Lora) -> Fitted:
    """The LoRA of a row, prepared for this MODEL and CLIP. Each step is done only once."""
    lora = source
    if isinstance(source, str):
        version = source, str(stamp(path_of("loras", source)))
        lora = cache.get(version, partial(load_listed, source))
    assert isinstance(lora, Lora)
    # These keys are weak, so that the cache does not keep a model in memory.
    modules = weakref.ref(model.model), clip and weakref.ref(clip.cond_stage_model)
    host = cache.get(modules, partial(describe, model, clip))
    return cache.get((lora, modules), partial(fit, host, lora))


def _missing_layers(
    fitted: Fitted, missing: list[str], has_clip: bool, allowed: bool
) -> list[Note]:
    """A warning if the model lacks some layers and that is `allowed`. Otherwise it is an error."""
    if not missing:
        return []
    names = first_few(f"{x} ({fitted.misfits[x]})" if x in fitted.misfits else x for x in missing)
    cause = f"the model cannot take {len(missing):,} of its layers: {names}"
    if not allowed:
        check_fits_at_all(fitted, has_clip=has_clip)
        raise LoraError(cause, file=fitted.whole.name, code="needs_partial")
    return [warning("left_out", f"{fitted.whole.name}: {cause}.", missing)]


def _joined_later(fits: list[Fitted], settings: list[Row]) -> Deferred:
    """Joining copies every factor, so it waits until another node uses the result."""

    def make() -> Lora:
        with host_run() as run:
            return joined([x.whole for x in fits], settings, run)

    return Deferred(make)


def _listed_rows(text: str, sockets: dict[str, Lora]) -> list[_Entry]:
    """The rows of the JSON text that are on, and then each connected socket that has no row."""
    try:
        listed = json.loads(text.strip() or "[]")
    except (ValueError, RecursionError) as error:
        raise LoraError(f"rows is not valid JSON: {error}") from None
    if not (isinstance(listed, list) and all(isinstance(x, dict) for x in listed)):
        raise LoraError('rows must be a list of objects, such as [{"file": "a.safetensors"}]')
    entries, unlisted = [], dict(sockets)
    for index, given in enumerate(listed):
        with in_file(f"row {index + 1}"):
            on, file, socket = given.pop("on", True), given.pop("file", ""), given.pop("socket", "")
            if unknown := given.keys() - {x.name for x in fields(Row)}:
                raise LoraError(f"there is no setting {min(unknown)!r:.40}")
            if not (isinstance(on, bool) and isinstance(file, str) and isinstance(socket, str)):
                raise LoraError("on must be true or false, and file and socket must be text")
            unlisted.pop(socket, None)
            # A row with no file yet, or whose socket is muted or empty, does nothing.
            if on and (file or socket in sockets):
                source = _listed_name(file) if file else sockets[socket]
                entries.append(_Entry(index, source, Row(**given)))
    return entries + [_Entry(None, lora, Row()) for lora in unlisted.values()]


def _listed_name(name: str) -> str:
    """The name as ComfyUI lists it. A workflow from Windows has backslashes."""
    wanted = name.replace("\\", "/")
    for listed in names_in("loras"):
        if listed.replace("\\", "/") == wanted:
            return listed
    raise LoraError(f"{name} is not in the loras folder")
