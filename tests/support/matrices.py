"""Matrices for an SVD: the families of LAPACK's tests, and others that break fast methods."""

import torch

EPS = torch.finfo(torch.float32).eps


def orthonormal(m, n, generator):
    return torch.linalg.qr(torch.randn(m, n, generator=generator, dtype=torch.float64))[0]


def families(m, n, seed=0):
    """{name: float64 matrix}, for m ≥ n."""
    generator = torch.Generator().manual_seed(seed)

    def gaussian(rows=m, columns=n):
        return torch.randn(rows, columns, generator=generator, dtype=torch.float64)

    def signs():
        return gaussian(1)[0].sign()

    def rotated(values):
        return orthonormal(m, n, generator) * values @ orthonormal(n, n, generator)

    index = torch.arange(n, dtype=torch.float64)
    ramp = index / max(1, n - 1)
    eye = torch.eye(m, n, dtype=torch.float64)
    spectra = {
        "even": 1 - (1 - EPS) * ramp,
        "geometric": EPS**ramp,
        "one large": torch.where(index == 0, 1.0, EPS).double(),
        "one small": torch.where(index == n - 1, EPS, 1.0).double(),
    }
    uniform = 2 * torch.rand(m, n, generator=generator, dtype=torch.float64) - 1
    bidiagonal = eye * EPS ** (2 * uniform.abs()) + eye.roll(1, 1).triu() * EPS ** (2 * uniform**2)
    rows = torch.arange(m, dtype=torch.float64)[:, None]
    twins = gaussian()
    twins[:, 1::2] = twins[:, : n // 2 * 2 : 2]
    return {
        "zero": 0 * eye,
        "identity": eye,
        **{f"diagonal, {name}": eye * values * signs() for name, values in spectra.items()},
        **{f"rotated, {name}": rotated(values) for name, values in spectra.items()},
        "diagonal, near overflow": eye * spectra["even"] * 1e20,
        "diagonal, near underflow": eye * spectra["even"] * 1e-20,
        "rotated, near overflow": rotated(spectra["even"]) * 1e20,
        "rotated, near underflow": rotated(spectra["even"]) * 1e-20,
        "uniform": uniform,
        "uniform, huge": uniform * 1e35,
        "uniform, tiny": uniform * 1e-35,
        "bidiagonal": bidiagonal,
        "gaussian": gaussian(),
        **{f"condition {c:g}": rotated(c**-ramp) for c in (4.9, 15.9, 1e2, 1e4, 1e6, 1e12)},
        "orthonormal": rotated(index**0),
        "nearly orthonormal": rotated(1 + 1e-5 * ramp),
        "two values": rotated(torch.where(index < n / 2, 1.0, 0.3).double()),
        "half rank": rotated((index < n / 2).double()),
        "rank one": gaussian(m, 1) @ gaussian(1, n),
        "ones": eye * 0 + 1,
        "one row": gaussian() * (rows == m // 2),
        "twin columns": twins,
        "zero columns": gaussian() * (index % 2),
        "columns graded up": gaussian() * 1e-8 ** (1 - ramp),
        "columns graded down": gaussian() * 1e-8**ramp,
        "rows graded": gaussian() * 1e-8 ** (rows / m),
        "hilbert": 1 / (rows + index + 1),
        "vandermonde": ((rows + 1) / m) ** index,
        "kahan": (eye - 0.3 * (rows < index)) * 0.954**rows,
    }


def svd_errors(a, u, s, vh):
    """Against float64, for each matrix: the error of S and of U S Vh, as shares of the largest
    singular value, and how far U and Vh are from orthonormal."""
    a, u, s, vh = (x.cpu().double() for x in (a, u, s, vh))
    exact = torch.linalg.svdvals(a)
    top = exact[..., 0].clamp_min(1e-300)
    eye = torch.eye(s.shape[-1], dtype=torch.float64)
    residual = (u * s[..., None, :] @ vh - a).nan_to_num(1e100, 1e100, 1e100)
    return {
        "S": (s - exact).abs().amax(-1) / top,
        "USVh": torch.linalg.matrix_norm(residual, 2) / top,
        "U": (u.mT @ u - eye).abs().amax((-2, -1)),
        "Vh": (vh @ vh.mT - eye).abs().amax((-2, -1)),
    }
