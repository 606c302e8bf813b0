"""The tabs of a panel. Each answers one question in words, and holds what `web/views` draws."""

from collections.abc import Mapping, Sequence
from math import prod
from statistics import median_low
from typing import Any

from ...core.reports import (
    AlignReport,
    CalibrateReport,
    CompareReport,
    InspectReport,
    Likeness,
    LoraPair,
    ResizeReport,
)
from ...families import is_text_encoder
from ...families.blocks import block_of, in_order, matching
from ...spectral.relations import advice
from ..words import count, dominant_channels, leading_error, megabytes, percent
from .spectra import band

View = dict[str, Any]

_MOST_ROWS = 1000
_WELL_USED = 0.75  # A LoRA uses its rank well if a typical layer needs more than this share of it.
_EVEN = 2  # A LoRA is evenly spread if no block has this many times an equal share.
# Once aligned, unrelated LoRAs agree by about 0.1, and runs of one concept by 0.3 or more.
_RELATED = 0.2
_LIKENESS = ["cosine", "agreement", "input overlap", "output overlap"]


def view(kind: str, tab: str, answer: str, **data: Any) -> View:
    """`kind` names the file in `web/views` that draws `data`."""
    return {"type": kind, "tab": tab, "answer": answer, **data}


def bars(
    tab: str, answer: str, blocks: Sequence[Any], series: list[str], *choices: tuple[str, Any]
) -> View:
    """A bar for each block and series. Each choice has a name, and values by series and block."""
    names = [block["name"] for block in blocks]
    rows = [{"name": name, "values": values} for name, values in choices]
    axis = {"title": tab.lower(), "reach": 0.01 if tab in ("Error", "Effect", "Share") else 1}
    return view("bars", tab, answer, blocks=names, series=series, choices=rows, **axis)


def _order(rows: int, total: int) -> str:
    """A sentence that says which of `total` items a table with this many rows shows."""
    shown = min(rows, _MOST_ROWS)
    return "The strongest come first." if shown == total else f"The table has the top {shown:,}."


def spectra(report: InspectReport) -> View:
    active = [layer for layer in report["layers"] if layer["norm"]]
    needed, rank = (median_low(layer[key] for layer in active) for key in ("rank_95", "rank"))
    verdict = "It uses its rank well" if needed > _WELL_USED * rank else "It has rank to spare"
    answer = f"{verdict}: a typical layer needs {needed:g} of its {count(int(rank), 'component')} "
    answer += "for 95% of its energy."
    if idle := len(report["layers"]) - len(active):
        answer += f" {count(idle, 'layer')} had no effect at all."
    return view("spectra", "Spectrum", answer)


def block_map(report: InspectReport, switched_off: Sequence[str] = ()) -> View:
    """The blocks that were `switched_off` have no layers any more, but keep an empty column."""
    names = in_order({*(block["name"] for block in report["blocks"]), *switched_off})
    if "effect_share" in report["blocks"][0]:
        return view("map", "Map", _where_it_matters(report["blocks"]), blocks=names)
    first, *others = sorted(report["blocks"], key=lambda block: -block["share"])[:3]
    answer = f"It acts most in {first['name']} ({first['share']:.0%} of its energy)"
    then = " and ".join(f"{block['name']} ({block['share']:.0%})" for block in others)
    answer += f", then in {then}." if then else "."
    if (blocks := len(report["blocks"])) > len(others) + 1 and first["share"] < _EVEN / blocks:
        answer = f"It is spread over {blocks} blocks: none holds more than {first['share']:.0%} "
        answer += "of its energy."
    return view("map", "Map", answer, blocks=names)


def _where_it_matters(blocks: Sequence[Any]) -> str:
    most = sorted(blocks, key=lambda block: -block["effect_share"])[:3]
    each = ", ".join(f"{block['name']} ({block['effect_share']:.0%})" for block in most)
    return f"The blocks that matter most to the image: {each}."


def effect_shares(report: CalibrateReport) -> View:
    blocks = report["blocks"]
    shares = "", [[block["effect_share"] for block in blocks]]
    return bars("Effect", _where_it_matters(blocks), blocks, ["share of the effect"], shares)


def sliders(report: InspectReport, rules: Mapping[str, float]) -> View:
    """For each block, what `web/maths/blocks.js` needs to know of the patterns in `rules`."""
    blocks, everything = [], [layer["name"] for layer in report["layers"]]
    matched = {pattern: {*matching(pattern, everything)} for pattern in rules}
    weights = {layer: rules[pattern] for pattern in rules for layer in matched[pattern]}
    for block in report["blocks"]:
        name = block["name"]
        layers = {layer["name"] for layer in report["layers"] if layer["block"] == name}
        first, *others = {weights.get(layer, 1.0) for layer in layers}
        blocks.append(
            {
                "name": name,
                "share": block["share"],
                "weight": None if others else first,
                "encoder": is_text_encoder(min(layers)),
                "also": sorted({block_of(x) for x in matching(name, everything)} - {name}),
                "within": [x for x in rules if layers <= matched[x]],
                "partly": [x for x in rules if set() < layers & matched[x] < layers],
            }
        )
    answer = "Each bar is that block's share of the energy, before its weight."
    return view("sliders", "Blocks", answer, blocks=blocks)


def curves(report: InspectReport) -> dict[str, Any]:
    """What `web/views/sizes.js` draws: size against error."""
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
            f"with {leading_error(best)}."
        )
    none = {"effect_error": 0} if "effect_share" in report["blocks"][0] else {}
    chosen = best or {"bytes": report["bytes"], "error": 0, **none}
    return view("sizes", "Size", answer, chosen=chosen, **curves(report))


def channels(report: InspectReport) -> View:
    dominant = dominant_channels(report)
    answer = "No channel dominates: each layer spreads its change over its inputs and outputs."
    if dominant:
        layers = count(len({name for _, name in dominant}), "layer")
        answer = f"Far stronger than their layer's median: {count(len(dominant), 'channel')} "
        answer += f"in {layers}. {_order(len(dominant), len(dominant))}"
    rows = [[name, c["side"], str(c["index"]), f"{c['gain']:.0f}×"] for c, name in dominant]
    columns = ["layer", "side", "channel", "gain"]
    return view("table", "Channels", answer, columns=columns, rows=rows[:_MOST_ROWS])


def overlay(
    answer: str, inputs: Sequence[InspectReport], merged: InspectReport | None = None
) -> View:
    bands = [band("merged", merged)] if merged else []
    bands += [band(report["inputs"][0], report) for report in inputs]
    return view("overlay", "Spectra", answer, bands=bands)


def errors(report: ResizeReport) -> View:
    blocks = report["blocks"]
    answer = f"The whole file's error is {percent(report['error'])}"
    if report["error"] and blocks:
        worst = max(blocks, key=lambda block: block["error"])
        answer += f". It is highest in {worst['name']}, at {percent(worst['error'])}"
    values = {"error": [block["error"] for block in blocks]}
    if "effect_error" in report:
        answer += f". Its effect error is {percent(report['effect_error'])}"
        values["effect error"] = [block["effect_error"] for block in blocks]
    return bars("Error", f"{answer}.", blocks, [*values], ("", [*values.values()]))


def agreement(report: AlignReport) -> View:
    before, after, blocks = report["agreement_before"], report["agreement_after"], report["blocks"]
    answer = "The two have no layer in common."
    if before is not None and after is not None:
        answer = f"Their factors agreed {percent(before)} before, and agree {percent(after)} now."
        if after < _RELATED:
            answer += " Unrelated LoRAs reach that much: merge these two by sum, not procrustes."
    values = [[b["agreement_before"] for b in blocks], [b["agreement_after"] for b in blocks]]
    return bars("Agreement", answer, blocks, ["before", "after"], ("", values))


def _likeness(of: Likeness, pair: LoraPair) -> list[float]:
    i, j = pair["inputs"]
    tables = of["cosine"], of["agreement"], of["input_overlap"], of["output_overlap"]
    return [table[i][j] for table in tables]


def _pair_name(report: CompareReport, pair: LoraPair) -> str:
    return " and ".join(report["inputs"][index] for index in pair["inputs"])


def matrix(report: CompareReport, calibrated: bool) -> View:
    names, cosine = report["inputs"], report["cosine"]
    pairs = []
    for i, j in (pair["inputs"] for pair in report["pairs"]):
        [words] = advice([names[i], names[j]], [[1, cosine[i][j]], [cosine[i][j], 1]], calibrated)
        pairs.append({"inputs": [i, j], "advice": words})
    answer = "How alike their changes are. Click a pair for advice on merging it."
    return view("matrix", "Matrix", answer, names=names, cosine=cosine, pairs=pairs)


def likeness_by_block(report: CompareReport) -> View:
    blocks = report["blocks"]
    choices = [
        (_pair_name(report, pair), [*zip(*(_likeness(b, pair) for b in blocks), strict=True)])
        for pair in report["pairs"]
    ]
    return bars("Likeness", "Where in the model a pair is alike.", blocks, _LIKENESS, *choices)


def likeness(report: CompareReport) -> View:
    rows = [
        [_pair_name(report, pair), *map(percent, _likeness(report, pair)), pair["relation"]]
        for pair in report["pairs"]
    ]
    answer = (
        "Cosine is how alike two changes are, agreement how alike their factors can be made, and "
        "overlap how far they use the same directions."
    )
    return view("table", "Pairs", answer, columns=["pair", *_LIKENESS, "verdict"], rows=rows)


def shared_components(report: CompareReport) -> View:
    total = sum(pair["shared_count"] for pair in report["pairs"])
    listed = [(pair, shared) for pair in report["pairs"] for shared in pair["shared"]]
    listed.sort(key=lambda entry: -abs(entry[1]["similarity"]) * prod(entry[1]["singular_values"]))
    rows = [
        [
            shared["layer"],
            " and ".join(str(index + 1) for index in pair["inputs"]),
            " and ".join(str(index + 1) for index in shared["components"]),
            percent(shared["similarity"]),
        ]
        for pair, shared in listed
    ]
    columns = ["layer", "LoRAs", "components", "similarity"]
    answer = f"They share {count(total, 'component')}. {_order(len(listed), total)}"
    answer = answer if total else "They share no component."
    return view("table", "Shared", answer, columns=columns, rows=rows[:_MOST_ROWS])
