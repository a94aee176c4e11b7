"""Post-Norm, the original Transformer's placement."""

from torch import Tensor

from normstack.model.schemes.base import Matrix, Operations, Scheme, Streams, register


@register("post")
class PostNorm(Scheme):
    def block(self, ops: Operations, index: int, streams: Streams) -> Streams:
        (x,) = streams
        x = ops.norm("attention_out", x, ops.attention(x))
        return (ops.norm("ffn_out", x, ops.ffn(x)),)

    def merge(self, ops: Operations, streams: Streams) -> Tensor:
        return streams[0]

    def init_std(self, matrix: Matrix) -> float:
        return matrix.xavier_std if matrix.in_block else self.constants["std"]
