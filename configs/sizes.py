"""Matrix sizes and floating-point work that follow from a config alone."""

from normstack.configs.schema import ModelConfig

# A multiply-add is two operations, and backward costs twice what forward does.
FLOPS_PER_WEIGHT = 6


def block_flops(model: ModelConfig, seq_len: int) -> int:
    """Per token, forward and backward. Attention counts only the half that the causal mask keeps."""
    return FLOPS_PER_WEIGHT * (model.block_weights + seq_len * model.width)


def head_flops(model: ModelConfig, vocab_size: int) -> int:
    return FLOPS_PER_WEIGHT * vocab_size * model.width


def flops_per_token(model: ModelConfig, seq_len: int, vocab_size: int) -> int:
    return model.layers * block_flops(model, seq_len) + head_flops(model, vocab_size)
