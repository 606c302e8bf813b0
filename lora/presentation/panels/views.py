"""The tabs of a panel. Each answers one question in words, and holds what `web/views` draws."""

from collections.abc import Sequence
from math import prod
from statistics import median_low
from typing import Any

from ...core.reports import (
    AlignReport,
    CompareReport,
    CutReport,
    InspectReport,
    LayerEntry,
    Likeness,
    Pair,
)
from .spectra import band
from .words import count, megabytes, percent

View = dict[str, Any]

_MOST_ROWS = 100
_WELL_USED = 0.75
_EVEN = 2  # times an equal share
# Once aligned, unrelated LoRAs agree by about 0.1, and runs of one concept by 0.3 or more.
_RELATED = 0.2
_LIKENESS = ["cosine", "agreement", "input overlap", "output overlap"]


def _view(kind: str, tab: str, answer: str, **data: Any) -> View:
    return {"type": kind, "tab": tab, "answer": answer, **data}


def ranks(layers: Sequence[LayerEntry]) -> str:
    """The rank of these layers, or its range."""
    found = sorted({layer["rank"] for layer in layers} - {0}) or [0]
    return f"{found[0]}" if len(found) == 1 else f"{found[0]} to {found[-1]}"


def spectra(report: InspectReport) -> View:
    active = [layer for layer in report["layers"] if layer["norm"]]
    needed, rank = (median_low(layer[key] for layer in active) for key in ("rank_95", "rank"))
    verdict = "It uses its rank well" if needed > _WELL_USED * rank else "It has rank to spare"
    answer = f"{verdict}: a typical layer needs {needed:g} of its {count(int(rank), 'component')} "
    answer += "for 95% of its energy."
    if idle := len(report["layers"]) - len(active):
        answer += f" {count(idle, 'layer')} had no effect at all."
    return _view("spectra", "Spectrum", answer)


def block_map(report: InspectReport) -> View:
    first, *others = sorted(report["blocks"], key=lambda block: -block["share"])[:3]
    answer = f"It acts most in {first['name']} ({first['share']:.0%} of its energy)"
    then = " and ".join(f"{block['name']} ({block['share']:.0%})" for block in others)
    answer += f", then in {then}." if then else "."
    if (blocks := len(report["blocks"])) > len(others) + 1 and first["share"] < _EVEN / blocks:
        answer = f"It is spread over {blocks} blocks: none holds more than {first['share']:.0%} "
        answer += "of its energy."
    return _view("map", "Map", answer, blocks=[block["name"] for block in report["blocks"]])


def _curves(report: InspectReport) -> dict[str, Any]:
    return {
        "bytes": report["bytes"],
        "size_curve": sorted(report["size_curve"], key=lambda point: point["bytes"]),
        "rank_curve": report["rank_curve"],
    }


def sizes(report: InspectReport) -> View:
    answer = "It has little to spare: any real saving costs more than 5% error."
    if best := report["suggestion"]:
        answer = (
            f"It can shrink from {megabytes(report['bytes'])} to {megabytes(best['bytes'])} "
            f"with {percent(best['error'])} error."
        )
    chosen = best or {"bytes": report["bytes"], "error": 0}
    return _view("cut", "Size", answer, chosen=chosen, **_curves(report))


def channels(report: InspectReport) -> View:
    found = [(c, layer["name"]) for layer in report["layers"] for c in layer["dominant_channels"]]
    found.sort(key=lambda entry: -entry[0]["gain"])
    answer = "No channel dominates: each layer spreads its change over its inputs and outputs."
    if found:
        layers = count(len({name for _, name in found}), "layer")
        answer = f"Far stronger than their layer's median: {count(len(found), 'channel')} "
        answer += f"in {layers}. The strongest come first."
    rows = [[name, c["side"], str(c["index"]), f"{c['gain']:.0f}×"] for c, name in found]
    columns = ["layer", "side", "channel", "gain"]
    return _view("table", "Channels", answer, columns=columns, rows=rows[:_MOST_ROWS])


def cut(report: CutReport, before: InspectReport, size: int, inputs: dict[str, Any]) -> View:
    answer = f"The result has rank {ranks(report['layers'])}"
    if report["dropped"]:
        answer += f", and {count(len(report['dropped']), 'layer')} fewer"
    if uniform := report["uniform"]:
        answer += (
            f". One rank for all ({uniform['rank']}) would give {megabytes(uniform['bytes'])} "
            f"and {percent(uniform['error'])} error"
        )
    chosen = {"bytes": size, "error": report["error"]}
    return _view("cut", "Size", f"{answer}.", chosen=chosen, ran=inputs, **_curves(before))


def kept_spectra(report: CutReport, before: InspectReport) -> View:
    kept, whole = (sum(layer["rank"] for layer in each["layers"]) for each in (report, before))
    return _view("spectra", "Spectrum", f"{kept:,} of {count(whole, 'component')} were kept.")


def overlay(
    answer: str, inputs: Sequence[InspectReport], merged: InspectReport | None = None
) -> View:
    bands = [band("merged", merged)] if merged else []
    bands += [band(report["inputs"][0], report) for report in inputs]
    return _view("overlay", "Spectra", answer, bands=bands)


def errors(report: CutReport) -> View:
    blocks = report["blocks"]
    answer = f"The whole file's error is {percent(report['error'])}"
    if report["error"] and blocks:
        worst = max(blocks, key=lambda block: block["error"])
        answer += f". It is highest in {worst['name']}, at {percent(worst['error'])}"
    return _view(
        "bars",
        "Error",
        f"{answer}.",
        title="error",
        reach=0.01,
        blocks=[block["name"] for block in blocks],
        series=["error"],
        choices=[{"name": "", "values": [[block["error"] for block in blocks]]}],
    )


def agreement(report: AlignReport) -> View:
    before, after, blocks = report["agreement_before"], report["agreement_after"], report["blocks"]
    answer = "The two have no layer in common."
    if before is not None and after is not None:
        answer = f"Their factors agreed {percent(before)} before, and agree {percent(after)} now."
        if after < _RELATED:
            answer += " Unrelated LoRAs reach that much: do not average these two."
    values = [[b["agreement_before"] for b in blocks], [b["agreement_after"] for b in blocks]]
    return _view(
        "bars",
        "Agreement",
        answer,
        title="agreement",
        reach=1,
        blocks=[block["name"] for block in blocks],
        series=["before", "after"],
        choices=[{"name": "", "values": values}],
    )


def _likeness(of: Likeness, pair: Pair) -> list[float]:
    i, j = pair["inputs"]
    tables = of["cosine"], of["agreement"], of["input_overlap"], of["output_overlap"]
    return [table[i][j] for table in tables]


def _pair_name(report: CompareReport, pair: Pair) -> str:
    return " and ".join(report["inputs"][index] for index in pair["inputs"])


def likeness_by_block(report: CompareReport) -> View:
    choices = [
        {
            "name": _pair_name(report, pair),
            "values": [*zip(*(_likeness(block, pair) for block in report["blocks"]), strict=True)],
        }
        for pair in report["pairs"]
    ]
    return _view(
        "bars",
        "Likeness",
        " ".join(report["advice"]),
        title="likeness",
        reach=1,
        blocks=[block["name"] for block in report["blocks"]],
        series=_LIKENESS,
        choices=choices,
    )


def likeness(report: CompareReport) -> View:
    rows = [
        [_pair_name(report, pair), *map(percent, _likeness(report, pair)), pair["relation"]]
        for pair in report["pairs"]
    ]
    answer = (
        "Cosine is how alike two changes are, agreement how alike their factors can be made, and "
        "overlap how far they use the same directions."
    )
    return _view("table", "Pairs", answer, columns=["pair", *_LIKENESS, "verdict"], rows=rows)


def shared_components(report: CompareReport) -> View:
    total = sum(pair["shared_count"] for pair in report["pairs"])
    answer = f"They share {count(total, 'component')}. The strongest come first."
    found = [(pair, shared) for pair in report["pairs"] for shared in pair["shared"]]
    found.sort(key=lambda entry: -abs(entry[1]["similarity"]) * prod(entry[1]["singular_values"]))
    rows = [
        [
            shared["layer"],
            " and ".join(str(index + 1) for index in pair["inputs"]),
            " and ".join(str(index + 1) for index in shared["components"]),
            percent(shared["similarity"]),
        ]
        for pair, shared in found
    ]
    return _view(
        "table",
        "Shared",
        answer if total else "They share no component.",
        columns=["layer", "LoRAs", "components", "similarity"],
        rows=rows[:_MOST_ROWS],
    )
