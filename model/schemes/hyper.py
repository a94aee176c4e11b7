"""mHC (arXiv 2512.24880): four streams, which each Pre-Norm sublayer reads, writes and mixes per token."""

import torch
from torch import Tensor
from torch.nn import functional

from normstack.model.schemes.base import Operations, Scheme, Streams, register

SINKHORN_ROUNDS = 20


@register("hyper")
class HyperConnections(Scheme):
    streams = 4

    def default_constants(self) -> dict[str, float]:
        return {"output_scale": (2 * self.depth) ** -0.5, "route_scale": 0.01, "route_bias": 4.0}

    def block(self, ops: Operations, index: int, streams: Streams) -> Streams:
        x = torch.stack(streams, 1)
        for number, (name, sublayer) in enumerate({"attention": ops.attention, "ffn": ops.ffn}.items()):
            read, write, mix = self._routes(ops, name, x, favoured=(2 * index + number) % self.streams)
            out = sublayer(ops.pre_norm(f"{name}_in", (read[:, :, None] * x).sum(1)))
            x = mix @ x + write[:, :, None] * out[:, None]
        return x.unbind(1)

    def merge(self, ops: Operations, streams: Streams) -> Tensor:
        return ops.pre_norm("final", torch.stack(streams).sum(0))

    def _routes(self, ops: Operations, name: str, x: Tensor, favoured: int) -> tuple[Tensor, Tensor, Tensor]:
        n, flat = self.streams, x.flatten(1)
        sizes = [n, n, n * n]
        router = ops.weight(f"{name}_router", sum(sizes), flat.shape[1])
        dynamic = functional.linear(functional.rms_norm(flat, flat.shape[1:], eps=ops.eps), router)
        # A bias for each logit, then a scale for each of the three routes.
        *biases, scales = ops.weight(f"{name}_route_offsets", sum(sizes) + 3).split([*sizes, 3])
        parts = zip(dynamic.split(sizes, 1), scales + self.constants["route_scale"], biases, strict=True)
        read, write, mix = (scale * logits + bias for logits, scale, bias in parts)
        # At first a sublayer reads mostly one stream, and the streams mostly keep to themselves.
        lean = self.constants["route_bias"] * (torch.eye(n, dtype=x.dtype, device=x.device) - 0.5)
        mix = mix.unflatten(1, (n, n)) + lean
        for _ in range(SINKHORN_ROUNDS):  # in logarithms, so that no sum underflows
            mix = mix.log_softmax(1).log_softmax(2)
        return (read + lean[favoured]).sigmoid(), 2 * write.sigmoid(), mix.exp()
