"""Norms and learned gains.

A gain is stored as its offset from 1. In bf16, values near 1 lie 0.4 to 0.8% apart, which is more than a
deep model's sublayer adds to its stream; offsets near 0 lie far closer.
"""

import torch
from torch import Tensor

from normstack.model.blueprint import Blueprint
from normstack.model.kernels.plain import NormResult, NormSpec, at_least_fp32
from normstack.model.schemes.base import NormCall
from normstack.parallel.layers import Piece, Weighted


class _Offset(Weighted):
    def __init__(self, name: str, blueprint: Blueprint, per_head: bool = False) -> None:
        shape = (blueprint.model.head_size if per_head else blueprint.model.width,)
        super().__init__(shape, [Piece(f"{name}.gain_offset", shape, (0,), shape)], is_split=False)
        self.group = blueprint.group
        self.sees_part_of_gradient = per_head or blueprint.group.splits_tokens

    def offset(self) -> Tensor:
        return self.group.share(self.weight) if self.sees_part_of_gradient else self.weight


class Gain(_Offset):
    def forward(self, x: Tensor) -> Tensor:
        return x * (1 + at_least_fp32(self.offset()))


class Norm(_Offset):
    """RMSNorm or LayerNorm over the last dimension, with a gain and no bias."""

    def __init__(self, name: str, blueprint: Blueprint, per_head: bool = False) -> None:
        super().__init__(name, blueprint, per_head)
        self.centre = blueprint.model.norm == "layernorm" and not per_head
        self.eps, self.add_norm = blueprint.model.norm_eps, blueprint.add_norm

    def forward(self, call: NormCall) -> NormResult:
        dtype = self.weight.dtype if call.for_sublayer else torch.promote_types(call.x.dtype, torch.float32)
        spec = NormSpec(self.centre, self.eps, call.alpha, call.scale, dtype)
        return self.add_norm(call.x, call.y, call.second, self.offset(), spec)
