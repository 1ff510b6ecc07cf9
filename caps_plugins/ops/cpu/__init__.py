"""Shared code of the CPU kernels: compilation, SIMD vectors, threads and matrix products."""
