"""Mix-LN (arXiv 2412.13795): Post-Norm in the first blocks, Pre-Norm in the rest."""

from normstack.model.schemes.base import Matrix, Operations, Scheme, Streams, register


@register("mix_ln")
class MixLN(Scheme):
    def default_constants(self) -> dict[str, float]:
        return {"post_blocks": self.depth // 4, "embedding_std": 0.4**0.5}

    def block(self, ops: Operations, index: int, streams: Streams) -> Streams:
        (x,) = streams
        if index < self.constants["post_blocks"]:
            x = ops.norm("attention_out", x, ops.attention(x))
            return (ops.norm("ffn_out", x, ops.ffn(x)),)
        x, normed = ops.add_pre_norm("ffn_in", x, ops.attention(ops.pre_norm("attention_in", x)))
        return (x + ops.ffn(normed),)

    def init_std(self, matrix: Matrix) -> float:
        return self.constants["embedding_std" if matrix.role == "embed_tokens" else "std"]
