"""Pre-Norm, as in GPT-2 and Llama."""

from normstack.model.schemes.base import Operations, Scheme, Streams, register


@register("pre")
class PreNorm(Scheme):
    def default_constants(self) -> dict[str, float]:
        return {"output_scale": (2 * self.depth) ** -0.5}

    def block(self, ops: Operations, index: int, streams: Streams) -> Streams:
        (x,) = streams
        x, normed = ops.add_pre_norm("ffn_in", x, ops.attention(ops.pre_norm("attention_in", x)))
        return (x + ops.ffn(normed),)
