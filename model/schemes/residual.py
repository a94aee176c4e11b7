"""ResiDual (arXiv 2304.14802): a Post-Norm stream, and a second that only sums the sublayers' outputs."""

from torch import Tensor

from normstack.model.schemes.base import Matrix, Operations, Scheme, Streams, register


@register("residual")
class ResiDual(Scheme):
    streams = 2

    def block(self, ops: Operations, index: int, streams: Streams) -> Streams:
        x, dual = streams
        x, dual = ops.dual_norm("attention_out", x, dual, ops.attention(x))
        return ops.dual_norm("ffn_out", x, dual, ops.ffn(x))

    def merge(self, ops: Operations, streams: Streams) -> Tensor:
        x, dual = streams
        return x + ops.norm("dual", dual)

    def init_std(self, matrix: Matrix) -> float:
        return matrix.xavier_std if matrix.in_block else self.constants["std"]
