"""The two requests that the buttons of the Library node's panel send to ComfyUI's server.

They are not inputs of the node, because a workflow from someone else must never move files.
"""

import asyncio
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...lora.collection.originals import ORIGINALS, restore
from ...lora.collection.scan import set_aside
from ...lora.core.errors import explain
from ...lora.core.notes import first_few
from ...lora.core.reports import Json
from ...lora.presentation.panels.collections import RESTORE_ROUTE, SET_ASIDE_ROUTE
from ...lora.presentation.words import count
from .folders import lora_folders, lora_paths


def add_routes() -> None:
    """Does nothing outside a running ComfyUI."""
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    if server:
        server.routes.post(SET_ASIDE_ROUTE)(_handler(_set_aside))
        server.routes.post(RESTORE_ROUTE)(_handler(_restore))


def _handler(act: Callable[[Any], str]) -> Callable[[Any], Any]:
    from aiohttp import web

    async def handle(request: Any) -> Any:
        # A page of another site cannot send this type without ComfyUI's consent.
        if request.content_type != "application/json":
            return web.Response(status=415, text="The request must be JSON.")
        try:
            return web.Response(text=await asyncio.to_thread(act, await request.json()))
        except (ValueError, OSError, LookupError, TypeError) as error:
            return web.Response(status=400, text=explain(error, "node"))

    return handle


def _set_aside(body: Any) -> str:
    """Moves the spare files of the `copies` that the panel shows, if they still are copies."""
    paths, reports = lora_paths(), []
    wanted = [(name, x["keep"]) for x in body["copies"] for name in x["files"] if name != x["keep"]]
    for folder in lora_folders():
        here = [pair for pair in wanted if all(paths.get(x) == folder / x for x in pair)]
        wanted = [pair for pair in wanted if pair not in here]
        if here:
            reports.append(set_aside(folder, [{"files": [x], "keep": keep} for x, keep in here]))
    moved = count(sum(len(x["set_aside"]) for x in reports), "spare file")
    left = first_few(name for name, _ in wanted)
    left = left and f" These are gone, or in another LoRA folder than the file to keep: {left}."
    return f"Moved {moved} to {ORIGINALS}. Run again to update the list.{left}{_failures(reports)}"


def _restore(_: Any) -> str:
    folders = [x for x in lora_folders() if Path(x, ORIGINALS).is_dir()]
    reports = [restore(folder, only_set_aside=True) for folder in folders]
    restored = count(sum(len(x["restored"]) for x in reports), "file")
    warnings = "".join(f" {text}" for x in reports for text in x["warnings"])
    return f"Restored {restored}. Run again to update the list.{warnings}{_failures(reports)}"


def _failures(reports: list[Json]) -> str:
    return "".join(f" {x['message']}." for report in reports for x in report["failed"])
