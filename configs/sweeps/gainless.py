"""DeepNorm and Keel without gains in the norms that the stream passes through.

Those 2N gains multiply. Adam moves each by about the rate, so a step scales a channel by up to exp(2N rate).
"""

from torch import Tensor
from torch.nn import functional

from normstack.model.schemes.base import NormCall, Operations, Streams, register
from normstack.model.schemes.deepnorm import DeepNorm
from normstack.model.schemes.keel import Keel


class WithoutGains(Operations):
    def __init__(self, ops: Operations) -> None:
        self.ops, self.eps = ops, ops.eps

    def norm(self, name: str, x: Tensor, y: Tensor | None = None, alpha: float = 1.0) -> Tensor:
        return functional.rms_norm(x if y is None else y.add(x, alpha=alpha), x.shape[-1:], eps=self.eps)

    def attention(self, x: Tensor) -> Tensor:
        return self.ops.attention(x)

    def ffn(self, x: Tensor) -> Tensor:
        return self.ops.ffn(x)

    def gain(self, name: str, x: Tensor) -> Tensor:
        return self.ops.gain(name, x)

    def weight(self, name: str, *shape: int) -> Tensor:
        return self.ops.weight(name, *shape)

    def normalise(self, name: str, call: NormCall) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.ops.normalise(name, call)


@register("deepnorm_gainless")
class GainlessDeepNorm(DeepNorm):
    def block(self, ops: Operations, index: int, streams: Streams) -> Streams:
        return super().block(WithoutGains(ops), index, streams)


@register("keel_gainless")
class GainlessKeel(Keel):
    def block(self, ops: Operations, index: int, streams: Streams) -> Streams:
        return super().block(WithoutGains(ops), index, streams)
