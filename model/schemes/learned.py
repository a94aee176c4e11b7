"""A learned placement: each sublayer has a gate that runs from Pre-Norm at 0 to Post-Norm at 1."""

import math

from torch import Tensor

from normstack.model.schemes.base import Matrix, Operations, Scheme, Streams, register


@register("learned")
class LearnedPlacement(Scheme):
    def default_constants(self) -> dict[str, float]:
        # All the gates together start as one Post-Norm sublayer, whatever the depth.
        return {"start": 1 / (2 * self.depth), "gate_rate": 5.0, "output_scale": (2 * self.depth) ** -0.5}

    def placement(self, gates: Tensor) -> Tensor:
        """From stored values to 0..1. A sine reaches both ends, unlike a sigmoid, and can leave them."""
        first_angle = math.asin(min(1.0, self.constants["start"]) ** 0.5)
        return (first_angle + self.constants["gate_rate"] * gates).sin().square()

    def block(self, ops: Operations, index: int, streams: Streams) -> Streams:
        (x,) = streams
        gates = self.placement(ops.weight("gates", 2))
        for gate, name, sublayer in zip(gates, ("attention", "ffn"), (ops.attention, ops.ffn), strict=True):
            total = x + sublayer(ops.fused(_blend, ops.norm(f"{name}_in", x), x, gate))
            x = ops.fused(_blend, total, ops.norm(f"{name}_out", total), gate)
        return (x,)

    def init_std(self, matrix: Matrix) -> float:
        # A gate weighs a branch against the stream; the tiny branches of `std` would leave it no gradient.
        std = matrix.xavier_std if matrix.in_block else self.constants["std"]
        return std * (self.constants["output_scale"] if matrix.writes_stream else 1)


def _blend(at_pre_norm: Tensor, at_post_norm: Tensor, gate: Tensor) -> Tensor:
    return at_pre_norm.lerp(at_post_norm, gate)
