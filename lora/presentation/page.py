"""A report as one self-contained page, drawn by the same modules as the nodes."""

import json
import posixpath
import re
from base64 import b64encode
from html import escape
from pathlib import Path
from typing import Any

from . import panels
from .panels import collections

_WEB = Path(__file__).parents[2] / "web"
_IMPORT = re.compile(r'(?<= from ")\.[^"]+')
_PANELS: dict[str, Any] = {
    "inspect": panels.inspected,
    "scan": collections.scanned,
    "history": collections.trained,
}

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
{style}</style>
<script type="importmap">{imports}</script>
<script type="application/json" id="payload">{payload}</script>
<script type="module">
import {{ Panel }} from "panel.js";
const panel = new Panel();
document.body.append(panel.element);
panel.show(JSON.parse(document.getElementById("payload").textContent));
</script>
<body></body>
</html>
"""


def _modules(name: str) -> dict[str, str]:
    """A module and those it imports, as data URLs. These have no folder, so paths become names."""
    imported = {}

    def rename(path: re.Match[str]) -> str:
        other = posixpath.normpath(posixpath.join(posixpath.dirname(name), path[0]))
        imported.update(_modules(other))
        return other

    source = _IMPORT.sub(rename, (_WEB / name).read_text("utf-8"))
    url = f"data:text/javascript;base64,{b64encode(source.encode()).decode()}"
    return imported | {name: url}


def render(report: Any) -> str:
    """The page for a report of `inspect`, `scan` or `history`."""
    return _PAGE.format(
        title=escape(report["inputs"][0]),
        style="".join((_WEB / name).read_text("utf-8") for name in ("panel.css", "page.css")),
        imports=json.dumps({"imports": _modules("panel.js")}),
        # No name in the file can close the script.
        payload=json.dumps(_PANELS[report["command"]](report)).replace("<", "\\u003c"),
    )
