"""LayerNorm Scaling: Pre-Norm whose sublayers read less the deeper they lie."""

from normstack.model.schemes.base import Operations, Scheme, Streams, register


@register("ln_scaling")
class LayerNormScaling(Scheme):
    def block(self, ops: Operations, index: int, streams: Streams) -> Streams:
        (x,) = streams
        scale = (index + 1) ** -0.5
        x, normed = ops.add_pre_norm("ffn_in", x, ops.attention(scale * ops.pre_norm("attention_in", x)))
        return (x + ops.ffn(scale * normed),)
