"""LoRAs with known contents, and float64 dense algebra to check results against."""

from dataclasses import replace

import torch

from lora_spectra.lora.core.calibration import LayerSample, Observation
from lora_spectra.lora.core.layers import Dense, Hadamard, Kronecker, LowRank, Tucker, map_factors
from lora_spectra.lora.core.value import Lora

SHAPES = ((96, 64), (48, 160), (70, 33), (96, 64))


def randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def orthonormal(seed, rows, columns):
    return torch.linalg.qr(randn(seed, rows, columns).double()).Q


def layer(seed, shape=(96, 64), rank=6, decay=0.7, scale=0.5):
    up = randn(2 * seed, shape[0], rank) * decay ** torch.arange(rank)
    return LowRank(0.1 * up, 0.1 * randn(2 * seed + 1, rank, shape[1]), scale)


def with_spectrum(seed, values, shape=(96, 64)):
    u, v = (orthonormal(2 * seed + i, n, len(values)) for i, n in enumerate(shape))
    return LowRank((u * torch.tensor(values)).float(), v.T.float())


def name(i):
    return f"blocks.{i // 2}.attn.{'qk'[i % 2]}"


def of(*layers, **fields):
    return Lora({name(i): x for i, x in enumerate(layers)}, **fields)


def lora(seed, ranks=(6, 6, 3, 9), shapes=SHAPES, **fields):
    layers = [layer(1000 * seed + i, shapes[i % len(shapes)], r) for i, r in enumerate(ranks)]
    return of(*layers, **{"name": f"lora{seed}.safetensors", **fields})


def every_kind(seed=0):
    """One layer of each kind, with the matrix of each worked out apart from the product's code."""

    def r(i, *shape):
        return 0.3 * randn(100 * seed + i, *shape)

    a, b, c, d = r(0, 24, 3), r(1, 3, 36), r(2, 24, 2), r(3, 2, 36)
    core, narrow, small = r(4, 3, 2, 3, 3), r(5, 2, 4), r(6, 4, 3)
    pairs = [
        (LowRank(a, b, 0.5, (3, 3)), 0.5 * a @ b),
        (Dense(r(7, 20, 12), -2.0), -2 * r(7, 20, 12)),
        (Tucker(a, core, narrow, 2.0), 2 * torch.einsum("oi,ijxy,jc->ocxy", a, core, narrow)),
        (Hadamard(LowRank(a, b), LowRank(c, d), 0.25), 0.25 * (a @ b) * (c @ d)),
        (Kronecker(Dense(small), LowRank(a, b), -0.5), -0.5 * torch.kron(small, a @ b)),
        (Kronecker(Dense(small), Dense(r(8, 6, 10))), torch.kron(small, r(8, 6, 10))),
    ]
    matrices = {name(i): matrix.flatten(1).double() for i, (_, matrix) in enumerate(pairs)}
    return of(*(x for x, _ in pairs)), matrices


def calibrated(x, seed=0, samples=40, unseen=()):
    """With inputs that lie mostly in a few channels, and layers of very different worth."""
    seen = {}
    for i, (key, layer) in enumerate(x.layers.items()):
        spread = (0.9 ** torch.arange(layer.shape[1])).roll(7 * seed)
        rows = (randn(50 * seed + i, samples, layer.shape[1]) * spread).bfloat16()
        seen |= {} if key in unseen else {key: LayerSample(rows, 5.0 ** (i % 3))}
    return replace(x, calibration=(*x.calibration, Observation(seen, 30.0)))


def changed(x, change):
    return replace(x, layers={key: change(value) for key, value in x.layers.items()})


def on(device, x, dtype=None):
    return changed(x, lambda layer: map_factors(layer, lambda t: t.to(device, dtype)))


def refactored(x, seed=0):
    """The same deltas from other factors: mixed, unevenly scaled, with a negative scale."""

    def mix(layer):
        rank = layer.rank
        g = (
            orthonormal(seed, rank, rank)
            * torch.linspace(1, 3, rank)
            @ orthonormal(seed + 1, rank, rank)
        )
        up, down = layer.up.cpu().double() @ g, g.inverse() @ layer.down.cpu().double()
        up, down = (t.float().to(layer.up.device) for t in (-up / 64, down * 16))
        return replace(layer, up=up, down=down, scale=-4 * layer.scale)

    return changed(x, mix)


def dense(layer):
    layer = layer.low_rank()
    return layer.scale * layer.up.cpu().double() @ layer.down.cpu().double()


def deltas(x):
    return {key: dense(value) for key, value in x.layers.items()}


def gap(got, want):
    """The relative error of some deltas; a missing layer is zero."""
    got, want = (deltas(x) if isinstance(x, Lora) else x for x in (got, want))
    assert got.keys() <= want.keys()
    lost = sum((got.get(key, 0) - x).square().sum() for key, x in want.items())
    return float((lost / sum(x.square().sum() for x in want.values())).sqrt())


def weighted_sum(loras, weights):
    total = {}
    for x, weight in zip(loras, weights, strict=True):
        for key, delta in deltas(x).items():
            total[key] = total.get(key, 0) + weight * delta
    return total


def svd(matrix, tolerance=1e-7):
    """U, s and V without the null components."""
    u, s, vh = torch.linalg.svd(matrix, full_matrices=False)
    live = s > tolerance * s[0]
    return u[:, live], s[live], vh[live].T


def truncated(matrix, rank):
    u, s, v = (x[..., :rank] for x in svd(matrix))
    return u * s @ v.T


def same_bits(a, b):
    return a.layers.keys() == b.layers.keys() and all(
        torch.equal(x.up, b.layers[key].up) and torch.equal(x.down, b.layers[key].down)
        for key, x in a.layers.items()
    )
