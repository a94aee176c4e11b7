"""HybridNorm* (arXiv 2503.04598): HybridNorm whose first block is Pre-Norm."""

from normstack.model.schemes.base import Operations, Scheme, Streams, register


@register("hybrid_star")
class HybridNormStar(Scheme):
    head_norms = "qkv"
    truncate_at = 3.0

    def default_constants(self) -> dict[str, float]:
        return {"std": (2.5 * self.width) ** -0.5, "output_scale": (2 * self.depth) ** -0.5}

    def block(self, ops: Operations, index: int, streams: Streams) -> Streams:
        (x,) = streams
        if index == 0:
            h, normed = ops.add_pre_norm("ffn_in", x, ops.attention(ops.pre_norm("attention_in", x)))
            return (h + ops.ffn(normed),)
        z = ops.norm("attention_out", x, ops.attention(x))
        return (z + ops.ffn(z),)
