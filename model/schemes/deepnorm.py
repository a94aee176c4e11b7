"""DeepNorm (arXiv 2203.00555): Post-Norm with a heavier skip and smaller initial branches."""

from torch import Tensor

from normstack.model.schemes.base import Matrix, Operations, Scheme, Streams, register


@register("deepnorm")
class DeepNorm(Scheme):
    def default_constants(self) -> dict[str, float]:
        return {"alpha": (2 * self.depth) ** 0.25, "beta": (8 * self.depth) ** -0.25}

    def block(self, ops: Operations, index: int, streams: Streams) -> Streams:
        (x,) = streams
        alpha = self.constants["alpha"]
        x = ops.norm("attention_out", x, ops.attention(x), alpha)
        return (ops.norm("ffn_out", x, ops.ffn(x), alpha),)

    def merge(self, ops: Operations, streams: Streams) -> Tensor:
        return streams[0]

    def init_std(self, matrix: Matrix) -> float:
        if not matrix.in_block:
            return self.constants["std"]
        return matrix.xavier_std * (1 if matrix.role in ("q_proj", "k_proj") else self.constants["beta"])
