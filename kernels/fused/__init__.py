"""Triton kernels, under the same names as in `reference`. Importing one imports Triton."""
