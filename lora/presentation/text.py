"""Reports as lines of text and tables, for a terminal."""

import re
from collections.abc import Sequence
from typing import Any

from ..core.notes import first_few
from ..core.reports import Json, worded
from ..files.outputs import SAFETENSORS_SUFFIXES
from .recipes import commands
from .words import count, dominant_channels, fine_percent, megabytes, ranks, survival

_LISTED = 5  # shared components
# Control codes, line breaks, marks that reverse the text, and bytes that are not text.
_CONTROLS = re.compile(r"[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: object) -> str:
    """The text with its control characters escaped, because names in files may have any."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """The lines of a table. Its first column is aligned to the left, and the rest to the right."""
    cells = [[plain(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in cells]


def remarks(report: Json) -> list[str]:
    """The notes and the warnings that follow any report."""
    notes = [f"Note: {text}" for text in worded(report, "note", "cli")]
    return notes + [f"Warning: {text}" for text in worded(report, "warning", "cli")]


def inspected(report: Any) -> list[str]:
    """For `inspect`: a table by block, and then what the user may want to act on."""

    def row(name: str, number: int, share: float, x: Json) -> list[object]:
        means = [f"{x[key]:.1f}" for key in ("effective_rank", "rank_90", "rank_95", "rank_99")]
        return [name, number, x["rank"], f"{x['norm']:.3g}", f"{share:.1%}", *means]

    layers = report["layers"]
    head = ["block", "layers", "rank", "norm", "share", "effective", "90%", "95%", "99%"]
    rows = [row(x["name"], x["layer_count"], x["share"], x) for x in report["blocks"]]
    size = megabytes(report["bytes"])
    lines = [
        f"{report['inputs'][0]}: {_layers(layers)}, {report['dtype']}, {size}",
        "",
        *table([head, *rows, row("all", len(layers), 1, report)]),
        "90%, 95%, 99%: the mean rank that holds that much of a layer's energy.",
        "",
    ]
    lines.append(f"Its hash in recipes is {report['hash']}.")
    if steps := commands(report["recipe"], report["inputs"][0]):
        lines += ["To make it again:", *(f"  {line}" for line in steps), ""]
    if zero := [x["name"] for x in layers if not x["norm"]]:
        lines.append(f"All zero: {first_few(zero)}.")
    if channels := dominant_channels(report):
        named = [f"{c['side']} {c['index']} of {name} ({c['gain']:.0f}x)" for c, name in channels]
        lines.append(f"Dominant channels: {first_few(named)}.")
    if point := report["suggestion"]:
        size, error = megabytes(point["bytes"]), fine_percent(point["error"])
        lines.append(f"Suggested size: {size}, at an error of {error} (resize --max-error 0.05).")
        return lines
    half = [p for p in report["size_curve"] if p["bytes"] <= report["bytes"] / 2]
    lines.append("Suggested size: as it is. An error of 5% would save little.")
    if half:
        size, error = megabytes(half[-1]["bytes"]), fine_percent(half[-1]["error"])
        lines.append(f"At {size}, the error would be {error}.")
    return lines


def written(report: Json) -> list[str]:
    """For every verb that writes a LoRA."""
    layers = [layer for layer in report["layers"] if layer["rank"]]
    lines = [
        f"Wrote {report['output']}: {_layers(layers)}, {megabytes(report['bytes'])}, "
        f"error {fine_percent(report['error'])} ({report['backend']} on {report['device']})."
    ]
    if not report["output"].lower().endswith(SAFETENSORS_SUFFIXES):
        lines.append("That is a PEFT folder. For ComfyUI, give a name that ends in .safetensors.")
    if report.get("reference_output"):
        lines.append(f"Wrote {report['reference_output']}: the reference, with balanced factors.")
    if report.get("agreement_after") is not None:
        before, after = report["agreement_before"], report["agreement_after"]
        lines.append(f"Agreement of the factors: {before:.3f} before, {after:.3f} after.")
    if report.get("distance") is not None:
        lines.append(f"Distance from the exact mean: {fine_percent(report['distance'])}.")
    if report.get("noise"):
        lines.append(f"About {fine_percent(report['noise'])} of the difference is rounding noise.")
    if report.get("dropped"):
        lines.append(f"Dropped layers: {first_few(report['dropped'])}.")
    if (uniform := report.get("uniform")) and uniform["error"] > report["error"]:
        lines.append(
            f"Rank {uniform['rank']} for all layers would give {megabytes(uniform['bytes'])} "
            f"and an error of {fine_percent(uniform['error'])}."
        )
    return lines


def baked(report: Json) -> list[str]:
    return [
        survival(report),
        f"Wrote {report['output']}: {count(len(report['layers']), 'tensor')} changed, "
        f"{megabytes(report['bytes'])} ({report['backend']} on {report['device']}).",
    ]


def compared(report: Json) -> list[str]:
    """For `compare`: a table by block for two LoRAs, or by pair for more, and then advice."""
    names, measures = report["inputs"], ("cosine", "agreement", "input_overlap", "output_overlap")

    def row(name: str, x: Json, i: int, j: int) -> list[str]:
        return [name, *(f"{x[measure][i][j]:.3f}" for measure in measures)]

    if len(names) == 2:
        rows = [*(row(x["name"], x, 0, 1) for x in report["blocks"]), row("all", report, 0, 1)]
    else:
        pairs = [pair["inputs"] for pair in report["pairs"]]
        rows = [row(f"{names[i]}, {names[j]}", report, i, j) for i, j in pairs]
    head = ["block" if len(names) == 2 else "pair", *(m.replace("_", " ") for m in measures)]
    lines = [*table([head, *rows]), ""]
    for pair in filter(lambda pair: pair["shared"], report["pairs"]):
        both = " and ".join(names[i] for i in pair["inputs"])
        lines.append(f"{both} share {count(pair['shared_count'], 'component')}. The strongest:")
        lines += [
            f"  {x['layer']}: components {x['components'][0] + 1} and {x['components'][1] + 1}, "
            f"similarity {x['similarity']:.2f}"
            for x in pair["shared"][:_LISTED]
        ]
    if not any(pair["shared"] for pair in report["pairs"]):
        lines.append("No component is shared.")
    return [*lines, *report["advice"]]


def trained(report: Json) -> list[str]:
    """For `history`."""
    head = ["file", "step", "norm", "effective rank", "change", "cosine to last"]
    rows = [
        [
            *(x["file"], "" if x["step"] is None else x["step"], f"{x['norm']:.4g}"),
            *(f"{x['effective_rank']:.1f}", f"{x['change']:.3g}", f"{x['cosine_to_last']:.4f}"),
        ]
        for x in report["steps"]
    ]
    return [*table([head, *rows]), "", f"In order of {report['ordered_by']}. {settling(report)}"]


def settling(report: Json) -> str:
    if report["settled"]:
        return f"The weights settled at {report['settled']}, within 10% of the last ones."
    return "The weights were still moving at the last checkpoint."


def near_duplicates(report: Json) -> list[str]:
    """For `compare` of a folder."""
    lines = [
        f"Near-duplicates: {' and '.join(x['inputs'])} (cosine {x['cosine']:.3f})"
        for x in report["near_duplicates"]
    ]
    compared = set(report["inputs"]) - {x["file"] for x in report["failed"]}
    return [*(lines or ["No near-duplicates."]), summary(len(compared), report["failed"])]


def summary(done: int, failed: Sequence[Json]) -> str:
    """The last line of a job on many files."""
    names = ", ".join(x["file"] for x in failed)
    return f"{done} done, {len(failed)} failed" + (f": {names}" if failed else ".")


def _layers(layers: Sequence[Any]) -> str:
    return f"{count(len(layers), 'layer')} of rank {ranks(layers)}"
