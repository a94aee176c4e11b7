"""SiameseNorm (arXiv 2602.08064), hybrid variant: a normalised and a raw stream feed each sublayer."""

from torch import Tensor

from normstack.model.schemes.base import Operations, Scheme, Streams, register


@register("siamese")
class SiameseNorm(Scheme):
    streams = 2
    head_norms = "qkv"
    truncate_at = 3.0

    def default_constants(self) -> dict[str, float]:
        return {"std": (2.5 * self.width) ** -0.5, "output_scale": (2 * self.depth) ** -0.5}

    def block(self, ops: Operations, index: int, streams: Streams) -> Streams:
        x, y = streams
        scale = (2 * (index + 1)) ** -0.5
        out = ops.attention(ops.gain("attention_gain", x) + ops.norm("attention_dual", y))
        x, y = ops.dual_norm("attention_out", x, y, out, scale)
        out = ops.ffn(ops.pre_norm("ffn_in", x, ops.norm("ffn_dual", y)))
        return x.add(out, alpha=scale), y + out

    def merge(self, ops: Operations, streams: Streams) -> Tensor:
        x, y = streams
        return ops.pre_norm("final", ops.norm("main", x), ops.norm("dual", y))
