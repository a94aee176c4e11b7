"""HybridNorm (arXiv 2503.04598): norms on q, k and v, and an FFN whose skip is normalised too."""

from normstack.model.schemes.base import Operations, Scheme, Streams, register


@register("hybrid")
class HybridNorm(Scheme):
    head_norms = "qkv"
    truncate_at = 3.0

    def default_constants(self) -> dict[str, float]:
        return {"std": (2.5 * self.width) ** -0.5, "output_scale": (2 * self.depth) ** -0.5}

    def block(self, ops: Operations, index: int, streams: Streams) -> Streams:
        (x,) = streams
        z = ops.norm("attention_out", x, ops.attention(x))
        return (z + ops.ffn(z),)
