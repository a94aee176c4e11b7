"""Sandwich or Peri-LN: a norm before and after each sublayer, and one on the embedding."""

from normstack.model.schemes.base import Operations, Scheme, Streams, register


@register("sandwich")
class Sandwich(Scheme):
    def block(self, ops: Operations, index: int, streams: Streams) -> Streams:
        (x,) = streams
        if index == 0:
            x = ops.norm("embedding", x)
        attended = ops.norm("attention_out", ops.attention(ops.pre_norm("attention_in", x)))
        x, normed = ops.add_pre_norm("ffn_in", x, attended)
        return (x + ops.norm("ffn_out", ops.ffn(normed)),)
