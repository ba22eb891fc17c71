"""Hand-written Triton kernels for the memory-bound work between matrix products."""
