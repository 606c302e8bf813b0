"""A report as one self-contained HTML page. The JavaScript that draws the nodes draws it too."""

import json
import os
import posixpath
import re
from base64 import b64encode
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..core.reports import Json
from ..core.spelling import Spelling
from . import panels
from .panels import collections
from .words import megabytes, ranks

_WEB = Path(__file__).parents[2] / "web"
_IMPORT = re.compile(r'(?<= from ")\.[^"]+')
_COLLECTIONS: dict[str, Any] = {"scan": collections.scanned, "history": collections.trained}

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
{style}</style>
"""
_PANEL = """\
<script type="importmap">{imports}</script>
<script type="application/json" id="payload">{payload}</script>
<script type="module">
import {{ Panel }} from "panel.js";
const panel = new Panel();
document.body.append(panel.element);
panel.show(JSON.parse(document.getElementById("payload").textContent));
matchMedia("(prefers-color-scheme: dark)").onchange = () => panel.refresh();
</script>
<body>{link}</body>
</html>
"""
_INDEX = """\
<body><div class="spectra-panel">
<div class="spectra-title">{title}</div>
<div class="spectra-table"><table>
<tr><th>file<th>rank<th>size
{rows}</table></div>
</div></body>
</html>
"""


def _modules(name: str) -> dict[str, str]:
    """A JavaScript module and all that it imports, as data URLs for the page's import map.

    A data URL cannot import a relative path, so each such path is replaced by its name in the map.
    """
    imported = {}

    def rename(path: re.Match[str]) -> str:
        other = posixpath.normpath(posixpath.join(posixpath.dirname(name), path[0]))
        imported.update(_modules(other))
        return other

    source = _IMPORT.sub(rename, (_WEB / name).read_text("utf-8"))
    url = f"data:text/javascript;base64,{b64encode(source.encode()).decode()}"
    return imported | {name: url}


def _head(title: str) -> str:
    style = "".join((_WEB / name).read_text("utf-8") for name in ("panel.css", "page.css"))
    return _HEAD.format(title=escape(title), style=style)


def render(report: Any, spelling: Spelling | None = None, index: Path | None = None) -> str:
    """The page for a report of `inspect`, `scan` or `history`.

    With the inspected LoRA's `spelling`, its filter finds a layer by its key too. `index` is the
    path from this page to the one that lists it.
    """
    collection = _COLLECTIONS.get(report["command"])
    panel = collection(report) if collection else panels.inspected(report, spelling)
    return _head(report["inputs"][0]) + _PANEL.format(
        link=_link(index, "← All files") if index else "",
        imports=json.dumps({"imports": _modules("panel.js")}),
        # With "<" escaped, no text from a user's file can end the script element.
        payload=json.dumps(panel).replace("<", "\\u003c"),
    )


def render_index(title: str, reports: Mapping[Path, Any], failed: Sequence[Json] = ()) -> str:
    """A page of links to the pages of these `inspect` reports, by their paths from its folder."""
    rows = [
        f"<tr><td>{_link(page, page.with_name(report['inputs'][0]).as_posix())}"
        f"<td>{ranks(report['layers'])}<td>{megabytes(report['bytes'])}\n"
        for page, report in reports.items()
    ]
    rows += [f"<tr><td>{escape(x['file'])}<td colspan=2>{escape(x['message'])}\n" for x in failed]
    return _head(title) + _INDEX.format(title=escape(title), rows="".join(rows))


def _link(page: Path, text: str) -> str:
    return f'<a href="./{quote(os.fsencode(page.as_posix()))}">{escape(text)}</a>'
