"""Plain torch: the path for the CPU, MPS, large widths and machines without Triton."""
