"""Keel (arXiv 2601.19895): norms on both sides of each sublayer, and a skip that grows with depth."""

from torch import Tensor

from normstack.model.schemes.base import Operations, Scheme, Streams, register


@register("keel")
class Keel(Scheme):
    def default_constants(self) -> dict[str, float]:
        return {"alpha": 2 * self.depth, "final_norm": True}

    def block(self, ops: Operations, index: int, streams: Streams) -> Streams:
        (x,) = streams
        attended = ops.attention(ops.pre_norm("attention_in", x))
        if index == 0:
            h, normed = ops.add_pre_norm("ffn_in", x, attended)
            return (ops.norm("ffn_out", h, ops.ffn(normed)),)
        alpha = self.constants["alpha"]
        x = ops.norm("attention_out", x, attended, alpha)
        return (ops.norm("ffn_out", x, ops.ffn(ops.pre_norm("ffn_in", x)), alpha),)

    def merge(self, ops: Operations, streams: Streams) -> Tensor:
        return ops.pre_norm("final", streams[0]) if self.constants["final_norm"] else streams[0]
