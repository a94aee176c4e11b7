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
        n, x = self.streams, torch.stack(streams, 1)
        # At first a sublayer reads mostly one stream, and the streams mostly keep to themselves.
        lean = self.constants["route_bias"] * (torch.eye(n, dtype=x.dtype, device=x.device) - 0.5)
        for number, (name, sublayer) in enumerate({"attention": ops.attention, "ffn": ops.ffn}.items()):
            router = ops.weight(f"{name}_router", n * (n + 2), n * self.width)
            # A bias for each logit, then a scale for each of the three routes.
            biases, scales = ops.weight(f"{name}_route_offsets", len(router) + 3).split(len(router))
            routing = router, biases, scales + self.constants["route_scale"]
            read, write, mix = ops.fused(_read, x, *routing, lean[(2 * index + number) % n], lean, ops.eps)
            x = ops.fused(_write, x, write, mix, sublayer(ops.pre_norm(f"{name}_in", read)))
        return x.unbind(1)

    def merge(self, ops: Operations, streams: Streams) -> Tensor:
        return ops.pre_norm("final", torch.stack(streams).sum(0))


def _read(
    x: Tensor, router: Tensor, biases: Tensor, scales: Tensor, read_lean: Tensor, mix_lean: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """What the sublayer reads, how much of its output each stream takes, and how the streams mix."""
    n, flat = x.shape[1], x.flatten(1)
    sizes = [n, n, n * n]
    dynamic = functional.linear(functional.rms_norm(flat, flat.shape[1:], eps=eps), router)
    parts = zip(dynamic.split(sizes, 1), scales, biases.split(sizes), strict=True)
    read, write, mix = (scale * logits + bias for logits, scale, bias in parts)
    mix = mix.unflatten(1, (n, n)) + mix_lean
    for _ in range(SINKHORN_ROUNDS):  # in logarithms, so that no sum underflows
        mix = mix.log_softmax(1).log_softmax(2)
    return ((read + read_lean).sigmoid()[:, :, None] * x).sum(1), 2 * write.sigmoid(), mix.exp()


def _write(x: Tensor, write: Tensor, mix: Tensor, out: Tensor) -> Tensor:
    return mix @ x + write[:, :, None] * out[:, None]
