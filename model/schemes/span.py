"""SpanNorm (arXiv 2601.22580): Post-Norm in which both skips start at the block's input."""

from torch import Tensor

from normstack.model.schemes.base import Operations, Scheme, Streams, register


@register("span")
class SpanNorm(Scheme):
    def default_constants(self) -> dict[str, float]:
        return {"output_scale": self.depth**-0.5}

    def block(self, ops: Operations, index: int, streams: Streams) -> Streams:
        (x,) = streams
        attended = ops.attention(ops.pre_norm("attention_in", x) if index == 0 else x)
        return (ops.norm("ffn_out", x, ops.ffn(ops.pre_norm("attention_out", x, attended))),)

    def merge(self, ops: Operations, streams: Streams) -> Tensor:
        return streams[0]
