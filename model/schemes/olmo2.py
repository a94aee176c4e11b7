"""OLMo 2: a norm on each sublayer's output, and on q and k across all heads."""

from normstack.model.schemes.base import Operations, Scheme, Streams, register


@register("olmo2")
class Olmo2(Scheme):
    joint_norms = "qk"

    def block(self, ops: Operations, index: int, streams: Streams) -> Streams:
        (x,) = streams
        x = x + ops.norm("attention_out", ops.attention(x))
        return (x + ops.norm("ffn_out", ops.ffn(x)),)
