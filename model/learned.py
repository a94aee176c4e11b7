"""Small weights that every tensor-parallel rank holds whole."""

import torch
from torch import Tensor

from normstack.model.blueprint import Blueprint
from normstack.parallel.layers import Piece, Weighted


class Learned(Weighted):
    """Calling it gives its value in fp32."""

    def __init__(
        self, name: str, shape: tuple[int, ...], blueprint: Blueprint, in_sublayer: bool = False
    ) -> None:
        """Inside a sublayer, each rank works on its own heads or channels."""
        super().__init__(shape, [Piece(name, shape, (0,) * len(shape), shape)], is_split=False)
        self.group = blueprint.group
        self.sees_part_of_gradient = in_sublayer or blueprint.group.splits_tokens

    def forward(self) -> Tensor:
        # Always a copy: ZeRO-3 frees the parameter when this returns.
        weight = self.weight.to(torch.promote_types(self.weight.dtype, torch.float32), copy=True)
        return self.group.share(weight) if self.sees_part_of_gradient else weight
