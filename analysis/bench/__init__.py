"""Benchmarks: the training step beside its peers, and the norm kernels."""
