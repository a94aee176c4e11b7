"""Norms and learned gains.

A gain is stored as its offset from 1. In bf16, values near 1 lie 0.4 to 0.8% apart, which is more than a
deep model's sublayer adds to its stream; offsets near 0 lie far closer.
"""

from enum import Enum, auto

import torch
from torch import Tensor

from normstack.model.blueprint import Blueprint
from normstack.model.kernels.plain import NormResult, NormSpec, add, at_least_fp32
from normstack.model.learned import Learned
from normstack.model.schemes.base import NormCall
from normstack.parallel.layers import Piece, Weighted

# DyT's authors start here in LLaMA-7B. Other norms start at 1, so that a stream passes them unshrunk.
DYT_SLOPES = {"attention_in": 0.8, "ffn_in": 0.2, "final": 0.2}


class Span(Enum):
    """What one row of a norm's input is."""

    STREAM = auto()
    HEAD = auto()
    SPLIT = auto()  # all heads, or all of the FFN's channels, of which each rank has its share


class _Offset(Weighted):
    def __init__(self, name: str, blueprint: Blueprint, size: int, span: Span = Span.STREAM) -> None:
        group, is_split = blueprint.group, span is Span.SPLIT
        share = size // group.size if is_split else size
        piece = Piece(f"{name}.gain_offset", (size,), (group.rank * share if is_split else 0,), (share,))
        super().__init__((share,), [piece], is_split)
        self.group = group
        self.sees_part_of_gradient = span is Span.HEAD or (span is Span.STREAM and group.splits_tokens)

    def offset(self) -> Tensor:
        return self.group.share(self.weight) if self.sees_part_of_gradient else self.weight

    def times_gain(self, x: Tensor) -> Tensor:
        return x * (1 + at_least_fp32(self.offset()))


class Gain(_Offset):
    def forward(self, x: Tensor) -> Tensor:
        return self.times_gain(x)


class Norm(_Offset):
    """RMSNorm, LayerNorm or DyT over the last dimension, with a gain and no bias."""

    def __init__(
        self, name: str, blueprint: Blueprint, size: int, span: Span = Span.STREAM, kind: str | None = None
    ) -> None:
        super().__init__(name, blueprint, size, span)
        self.kind = kind or blueprint.model.norm
        self.eps, self.add_norm = blueprint.model.norm_eps, blueprint.add_norm
        if self.kind == "dyt":
            self.first_slope = DYT_SLOPES.get(name.rpartition(".")[2], 1.0)
            self.slope = Learned(f"{name}.slope_offset", (1,), blueprint, span is not Span.STREAM)

    def forward(self, call: NormCall) -> NormResult:
        dtype = self.weight.dtype if call.for_sublayer else torch.promote_types(call.x.dtype, torch.float32)
        spec = NormSpec(self.kind == "layernorm", self.eps, call.alpha, call.scale, dtype, call.gives_sum)
        if self.kind != "dyt" and not (self.is_split and self.group.size > 1):
            return self.add_norm(call.x, call.y, call.second, self.offset(), spec)
        total, second = add(call.x, call.y, call.second, spec)
        standardise = self._squash if self.kind == "dyt" else self._standardise_across_ranks
        return self.times_gain(standardise(at_least_fp32(total), spec)).to(dtype), total, second

    def for_sublayer(self, x: Tensor) -> Tensor:
        return self(NormCall(x, for_sublayer=True))[0]

    def _squash(self, total: Tensor, spec: NormSpec) -> Tensor:
        # A true norm cancels a heavy skip's weight; tanh would saturate under it.
        return torch.tanh(total * ((self.first_slope + self.slope()) / max(1.0, spec.alpha)))

    def _standardise_across_ranks(self, total: Tensor, spec: NormSpec) -> Tensor:
        def mean(values: Tensor) -> Tensor:
            return self.group.sum(values.mean(-1, keepdim=True)) / self.group.size

        centred = total - mean(total) if spec.centre else total
        return centred * torch.rsqrt(mean(centred.square()) + spec.eps)


def inner_norm(sublayer: str, blueprint: Blueprint, size: int) -> Norm | None:
    """The norm before a sublayer's output projection, if the scheme has one."""
    return (
        Norm(f"{sublayer}.inner_norm", blueprint, size, Span.SPLIT) if blueprint.scheme.inner_norms else None
    )
