"""What Llama calls our settings and tensors."""

import re

SETTINGS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "ffn_width": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
    "rope_theta": "rope_theta",
}
ARCHITECTURE = {"scheme": "pre", "norm": "rmsnorm", "activation": "swiglu", "qk_norm": False}
"""With these settings, our model is Llama."""

_NORMS = {"attention_in": "input_layernorm", "ffn_in": "post_attention_layernorm", "final": "norm"}


def llama_gain(name: str) -> str | None:
    """Llama's name for the gain that is 1 plus this tensor. None for matrices, which have its names."""
    match = re.fullmatch(r"(.+)\.norms\.(\w+)\.gain_offset", name)
    return f"{match[1]}.{_NORMS[match[2]]}.weight" if match else None
