"""Reports in words and tables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..lora.presentation.panels.views import ranks
from ..lora.presentation.panels.words import count
from .terminal import plain, table

Json = Mapping[str, Any]

_LISTED = 5


class Outcome(NamedTuple):
    """What a verb prints with `--json`, and without."""

    report: Json
    text: str


def told(report: Json, lines: Iterable[str]) -> Outcome:
    remarks = [
        f"{label}: {sentence}"
        for label, field in (("Note", "notes"), ("Warning", "warnings"))
        for sentence in report.get(field, ())
    ]
    return Outcome(report, "\n".join(map(plain, [*lines, *remarks])))


def megabytes(size: int) -> str:
    return f"{size / 1e6:.3g} MB" if size < 1e8 else f"{size / 1e6:.0f} MB"


def percent(share: float) -> str:
    return f"{share:.2%}" if share >= 1e-4 or not share else "under 0.01%"


def inspected(report: Json) -> list[str]:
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
    if zero := [x["name"] for x in layers if not x["norm"]]:
        lines.append(f"All zero: {_some(zero)}.")
    channels = [(c, x["name"]) for x in layers for c in x["dominant_channels"]]
    if channels:
        channels.sort(key=lambda found: -found[0]["gain"])
        named = [f"{c['side']} {c['index']} of {name} ({c['gain']:.0f}x)" for c, name in channels]
        lines.append(f"Dominant channels: {_some(named)}.")
    if point := report["suggestion"]:
        size, error = megabytes(point["bytes"]), percent(point["error"])
        return [
            *lines,
            f"Suggested size: {size}, at an error of {error} (resize --max-error 0.05).",
        ]
    half = [p for p in report["size_curve"] if p["bytes"] <= report["bytes"] / 2]
    lines.append("Suggested size: as it is. Little can go within an error of 5%.")
    if half:
        size, error = megabytes(half[-1]["bytes"]), percent(half[-1]["error"])
        lines.append(f"At {size}, the error would be {error}.")
    return lines


def written(report: Json) -> list[str]:
    """For every verb that writes a LoRA."""
    layers = [layer for layer in report["layers"] if layer["rank"]]
    lines = [
        f"Wrote {report['output']}: {_layers(layers)}, {megabytes(report['bytes'])}, "
        f"error {percent(report['error'])} ({report['backend']} on {report['device']})."
    ]
    if not report["output"].lower().endswith(".safetensors"):
        lines.append("That is a PEFT folder. For ComfyUI, give a name that ends in .safetensors.")
    if report.get("reference_output"):
        lines.append(f"Wrote {report['reference_output']}: the reference, in the same frame.")
    if report.get("agreement_after") is not None:
        before, after = report["agreement_before"], report["agreement_after"]
        lines.append(f"Agreement of the factors: {before:.3f} before, {after:.3f} after.")
    if report.get("distance") is not None:
        lines.append(f"Distance from the exact mean: {percent(report['distance'])}.")
    if report.get("dropped"):
        lines.append(f"Dropped whole: {_some(report['dropped'])}.")
    if uniform := report.get("uniform"):
        lines.append(
            f"Rank {uniform['rank']} for all layers would give {megabytes(uniform['bytes'])} "
            f"and an error of {percent(uniform['error'])}."
        )
    return lines


def compared(report: Json) -> list[str]:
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


def _layers(layers: Sequence[Any]) -> str:
    return f"{count(len(layers), 'layer')} of rank {ranks(layers)}"


def _some(items: Sequence[str]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(items[:_LISTED]) + more
