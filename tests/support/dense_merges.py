"""The merge methods on dense float64 matrices, written from their definitions."""

import torch
from planted import svd


def polar(x):
    u, _, vh = torch.linalg.svd(x, full_matrices=False)
    return u @ vh


def power(symmetric, exponent, floor=0.0):
    values, vectors = torch.linalg.eigh(symmetric)
    return vectors * values.clamp(min=floor) ** exponent @ vectors.T


def tsv(matrices):
    """X·W·(W·G′·W)^-½ on each side, with W = √S and G′ the Gram matrix with a floor of 0.3."""
    u, s, v = (torch.cat(x, -1) for x in zip(*map(svd, matrices), strict=True))
    w = s.sqrt().diag()
    u, v = (x @ w @ power(w @ power(x.T @ x, 1, 0.3) @ w, -0.5) for x in (u, v))
    return u * s @ v.T


def ties(matrices, density):
    basis = svd(torch.cat(matrices, 1))[0]
    x = torch.stack([basis.T @ matrix for matrix in matrices])
    least = x.abs().flatten(1).topk(round(density * x[0].numel())).values[:, -1]
    x = x * (x.abs() >= least[:, None, None])
    agrees = x.sign() == x.sum(0).sign()
    return basis @ ((x * agrees).sum(0) / (agrees & (x != 0)).sum(0).clamp(min=1))


def balanced(matrix, rank):
    """U√s above V√s, padded to this rank."""
    u, s, v = svd(matrix)
    return torch.nn.functional.pad(torch.cat([u, v]) * s.sqrt(), (0, rank - len(s)))


def agreement(a, b):
    x, y = (balanced(matrix, min(a.shape)) for matrix in (a, b))
    return float(torch.linalg.svdvals(x.T @ y).sum() / (x.norm() * y.norm()))


def aligned_mean(matrices, weights):
    """In the frame of the first, which must have the highest rank."""
    rank, out = len(svd(matrices[0])[1]), len(matrices[0])
    stacks = [balanced(matrix, rank) for matrix in matrices]
    turned = [x @ polar(x.T @ stacks[0]) for x in stacks]
    mean = sum(w * x for w, x in zip(weights, turned, strict=True)) / sum(weights)
    return mean[:out] @ mean[out:].T
