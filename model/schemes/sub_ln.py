"""Sub-LN (Magneto): Pre-Norm with a second norm inside each sublayer, and larger initial branches."""

import math

from normstack.model.schemes.base import Matrix, Operations, Scheme, Streams, register


@register("sub_ln")
class SubLN(Scheme):
    inner_norms = True

    def default_constants(self) -> dict[str, float]:
        return {"gamma": math.log(2 * self.depth) ** 0.5, "embedding_std": 1.0}

    def block(self, ops: Operations, index: int, streams: Streams) -> Streams:
        (x,) = streams
        x, normed = ops.add_pre_norm("ffn_in", x, ops.attention(ops.pre_norm("attention_in", x)))
        return (x + ops.ffn(normed),)

    def init_std(self, matrix: Matrix) -> float:
        if not matrix.in_block:
            return self.constants["embedding_std" if matrix.role == "embed_tokens" else "std"]
        return matrix.xavier_std * (1 if matrix.role in ("q_proj", "k_proj") else self.constants["gamma"])
