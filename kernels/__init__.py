"""Batched linear algebra on Triton, with a plain torch path of the same accuracy beside it."""

from .linear import CompatibleLinear, compatible_linear
from .newton_schulz import newton_schulz_invsqrt
from .norm import rms_norm, rms_norm_add_residual
from .procrustes import batched_procrustes, kabsch
from .runtime.dispatch import triton_imports
from .sinkhorn import l2_sinkhorn, mhc_sinkhorn
from .svd import batched_svd, batched_svd2, batched_svd3, batched_svdvals, gram_eigh_svd

HAS_TRITON: bool  # whether Triton imports; found out on first use

__all__ = [
    "HAS_TRITON",
    "CompatibleLinear",
    "batched_procrustes",
    "batched_svd",
    "batched_svd2",
    "batched_svd3",
    "batched_svdvals",
    "compatible_linear",
    "gram_eigh_svd",
    "kabsch",
    "l2_sinkhorn",
    "mhc_sinkhorn",
    "newton_schulz_invsqrt",
    "rms_norm",
    "rms_norm_add_residual",
]


def __getattr__(name: str) -> bool:
    if name != "HAS_TRITON":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return triton_imports()
