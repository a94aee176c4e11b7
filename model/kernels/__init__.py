"""Scale, add and normalise: in plain PyTorch and fused in Triton."""
