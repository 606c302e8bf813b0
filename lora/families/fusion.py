"""Fused weights, such as `qkv`, against the separate layers that diffusers has for them."""

from collections.abc import Collection, Mapping

from torch import Tensor

from ..core.errors import LoraError
from ..core.layers import Kronecker, Layer
from . import rows
from .family import Family, Shape


def whole_of(name: str, family: Family) -> str:
    """The weight that this layer is all or a piece of: `qkv` for `qkv:k`."""
    return name.partition(":")[0] if name in family.paths else name


def spans_of(piece: str, width: int, family: Family) -> rows.Spans:
    """A piece's rows in a fused weight with this many inputs."""
    runs = family.pieces[piece.rpartition(":")[2]]
    return [(start * width // family.unit, stop * width // family.unit) for start, stop in runs]


def height_of(name: str, width: int, family: Family) -> int:
    """The rows of a piece or of a fused weight with this many inputs; 0 for any other layer."""
    return _height(name, family) * width // family.unit


def pieces_of(name: str, shape: Shape, family: Family) -> dict[str, rows.Spans]:
    """The diffusers layers that make up this one, with their rows; none if it is one itself."""
    whole, _, tag = name.partition(":")
    if name not in family.paths or (tag and family.paths[name]):
        return {}
    height = _height(name, family)
    inside = [
        f"{whole}:{other}"
        for other, spans in family.pieces.items()
        if family.paths.get(f"{whole}:{other}") and max(spans)[1] <= height
    ]
    covered = sum(_height(piece, family) for piece in inside) == height
    if not covered or shape[0] != height_of(name, shape[1], family):
        return {}
    return {piece: spans_of(piece, shape[1], family) for piece in inside}


def fused_height(name: str, shape: Shape, family: Family) -> int | None:
    """The rows of the weight that this layer is all or part of; None if its shape does not fit."""
    fits = shape[0] == height_of(name, shape[1], family)
    return height_of(name.partition(":")[0], shape[1], family) if fits else None


def overlapping(names: Collection[str], family: Family) -> list[str]:
    """The weights that have the same rows under two of these names."""
    taken: set[tuple[str, int]] = set()
    found = set()
    for name in family.paths.keys() & names:
        whole, _, tag = name.partition(":")
        spans = family.pieces[tag] if tag else [(0, 1)]
        units = {(whole, unit) for start, stop in spans for unit in range(start, stop)}
        if units & taken or (tag and whole in names):
            found.add(whole)
        taken |= units
    return sorted(found)


def fuse(
    layers: Mapping[str, Layer], family: Family, *, any_kind: bool = False
) -> dict[str, Layer]:
    """With the pieces of each weight as one layer, wherever that can be of their kind.

    With `any_kind`, pieces become plain low-rank layers if need be, so only DoRAs stay apart.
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
            both = [rows.Piece(x.low_rank(), [(0, height)]) for x in (result[piece], part)]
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
        if tag and piece in family.paths:
            if vector.ndim != 1 or not len(vector) or len(vector) % _height(piece, family):
                raise LoraError(f"its bias has the shape {tuple(vector.shape)}", layer=piece)
            width = len(vector) * family.unit // _height(piece, family)
            spans = spans_of(tag, width, family)
            vector = rows.add_rows([vector], [spans], height_of(whole, width, family))
            name = f"{whole}.bias"
        if name in fused:
            if fused[name].shape != vector.shape:
                raise LoraError("the biases of its parts do not fit together", layer=whole)
            vector = rows.add_rows([fused[name], vector], [[(0, len(vector))]] * 2, len(vector))
        fused[name] = vector
    return fused


def split_vectors(vectors: Mapping[str, Tensor], family: Family) -> dict[str, Tensor]:
    """With the bias of each fused weight as the biases of its pieces, less those that are zero."""
    result: dict[str, Tensor] = {}
    for name, vector in vectors.items():
        whole = name.removesuffix(".bias")
        # Where diffusers has the whole weight too, a vector's length does not say which it is.
        height = 0 if family.paths.get(whole) else _height(whole, family)
        width = vector.numel() * family.unit // height if height else 0
        pieces = pieces_of(whole, (vector.numel(), width), family) if width else {}
        parts = {f"{piece}.bias": rows.take(vector, spans) for piece, spans in pieces.items()}
        result |= {k: x for k, x in parts.items() if x.any()} if parts else {name: vector}
    return result


def _join(group: Mapping[str, Layer], family: Family, any_kind: bool) -> Layer | None:
    heights = {fused_height(name, layer.shape, family) for name, layer in group.items()}
    height = heights.pop()
    if heights or height is None:
        return None
    pieces = []
    for name in sorted(group):
        layer, tag = group[name], name.partition(":")[2]
        spans = spans_of(tag, layer.shape[1], family) if tag else [(0, height)]
        pieces.append(rows.Piece(layer, spans))
    joined = rows.stack(pieces, height)
    if joined is None and any_kind:
        joined = rows.stack([rows.Piece(x.low_rank(), spans) for x, spans in pieces], height)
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


def _height(name: str, family: Family) -> int:
    """The rows of a piece or of a fused weight, in the family's unit."""
    if tag := name.partition(":")[2]:
        return rows.count(family.pieces[tag])
    stops = (max(x)[1] for tag, x in family.pieces.items() if f"{name}:{tag}" in family.paths)
    return max(stops, default=0)
