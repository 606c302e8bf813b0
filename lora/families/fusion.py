"""Fused weights, such as `qkv`, against the separate layers that diffusers has for them."""

from collections.abc import Collection, Mapping

from torch import Tensor

from ..core.layers import Kronecker, Layer
from . import rows
from .family import Family, Shape

# A piece's rows in the fused weight, in units of the layer's input width.
_PIECES = {
    "q": [(0, 1)],
    "k": [(1, 2)],
    "v": [(2, 3)],
    "mlp": [(3, 7)],
    "qkv": [(0, 3)],
    "swapped": [(1, 2), (0, 1)],
}


def whole_of(name: str, family: Family) -> str:
    return name.partition(":")[0] if name in family.paths else name


def spans_of(piece: str, width: int) -> rows.Spans:
    """A piece's rows in a fused weight with this many inputs."""
    return [(start * width, stop * width) for start, stop in _PIECES[piece.rpartition(":")[2]]]


def pieces_of(name: str, shape: Shape, family: Family) -> dict[str, rows.Spans]:
    """The diffusers layers inside this one, with their rows; none if it is one itself."""
    whole, _, tag = name.partition(":")
    if name not in family.paths or (tag and family.paths[name]):
        return {}
    height = _units(tag) if tag else _height(whole, family)
    if shape[0] != height * shape[1]:
        return {}
    return {
        f"{whole}:{other}": spans_of(other, shape[1])
        for other, spans in _PIECES.items()
        if family.paths.get(f"{whole}:{other}") and max(spans)[1] <= height
    }


def fused_height(name: str, shape: Shape, family: Family) -> int | None:
    """The rows of the weight that this layer is all or part of; None if its shape does not fit."""
    whole, _, tag = name.partition(":")
    height = _height(whole, family)
    return height * shape[1] if shape[0] == (_units(tag) if tag else height) * shape[1] else None


def overlapping(names: Collection[str], family: Family) -> list[str]:
    """The weights that have the same rows under two of these names."""
    taken: set[tuple[str, int]] = set()
    found = set()
    for name in family.paths.keys() & names:
        whole, _, tag = name.partition(":")
        spans = spans_of(tag, 1) if tag else [(0, 1)]
        units = {(whole, unit) for start, stop in spans for unit in range(start, stop)}
        if units & taken or (tag and whole in names):
            found.add(whole)
        taken |= units
    return sorted(found)


def fuse(
    layers: Mapping[str, Layer], family: Family, *, any_kind: bool = False
) -> dict[str, Layer]:
    """With the pieces of each weight as one layer, wherever that can be of their kind.

    With `any_kind`, only DoRAs can stay apart.
    """
    groups: dict[str, dict[str, Layer]] = {}
    for name, layer in layers.items():
        groups.setdefault(whole_of(name, family), {})[name] = layer
    fused: dict[str, Layer] = {}
    for whole, group in groups.items():
        joined = None if group.keys() == {whole} else _join(group, family, any_kind)
        fused |= group if joined is None else {whole: joined}
    return fused


def split(
    layers: Mapping[str, Layer], family: Family, *, any_kind: bool = False
) -> dict[str, Layer]:
    """With each fused layer as its pieces, wherever they can be of its kind."""
    result: dict[str, Layer] = {}
    for name, layer in layers.items():
        for piece, part in _cut(name, layer, family, any_kind).items():
            if piece not in result:
                result[piece] = part
                continue
            # A file may change a weight both as a whole and by pieces. The changes add.
            height = part.shape[0]
            both = [rows.Placed(x.low_rank(), [(0, height)]) for x in (result[piece], part)]
            if (total := rows.stack(both, height)) is None:
                return dict(layers)
            result[piece] = total
    return result


def fuse_vectors(vectors: Mapping[str, Tensor], family: Family) -> dict[str, Tensor]:
    """With the biases of pieces as changes to the whole bias, which is all that ComfyUI takes."""
    fused: dict[str, Tensor] = {}
    for name, vector in vectors.items():
        piece = name.removesuffix(".bias")
        whole, _, tag = piece.partition(":")
        if tag and piece in family.paths and len(vector) % _units(tag) == 0:
            unit = len(vector) // _units(tag)
            vector = rows.add_rows([vector], [spans_of(tag, unit)], _height(whole, family) * unit)
            name = f"{whole}.bias"
        if name in fused:
            height = len(vector)
            vector = rows.add_rows([fused[name], vector], [[(0, height)]] * 2, height)
        fused[name] = vector
    return fused


def _join(group: Mapping[str, Layer], family: Family, any_kind: bool) -> Layer | None:
    heights = {fused_height(name, layer.shape, family) for name, layer in group.items()}
    height = heights.pop()
    if heights or height is None:
        return None
    pieces = []
    for name in sorted(group):
        layer, tag = group[name], name.partition(":")[2]
        pieces.append(rows.Placed(layer, spans_of(tag, layer.shape[1]) if tag else [(0, height)]))
    joined = rows.stack(pieces, height)
    if joined is None and any_kind:
        joined = rows.stack([rows.Placed(x.low_rank(), spans) for x, spans in pieces], height)
    return joined


def _cut(name: str, layer: Layer, family: Family, any_kind: bool) -> dict[str, Layer]:
    parts: dict[str, Layer] = {}
    for piece, spans in pieces_of(name, layer.shape, family).items():
        part = rows.cut(layer, spans)
        if part is None and any_kind and isinstance(layer, Kronecker):
            return _cut(name, layer.low_rank(), family, any_kind)
        if part is None:
            return {name: layer}
        parts[piece] = part
    used = {piece: kept for piece, part in parts.items() if (kept := rows.pruned(part))}
    return used or parts or {name: layer}


def _height(whole: str, family: Family) -> int:
    tags = (tag for tag in _PIECES if f"{whole}:{tag}" in family.paths)
    return max((max(_PIECES[tag])[1] for tag in tags), default=0)


def _units(tag: str) -> int:
    return sum(stop - start for start, stop in _PIECES[tag])
