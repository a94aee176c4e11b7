"""The decoder, its norm schemes and its kernels."""
